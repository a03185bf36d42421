"""Folders and archives as tools export them."""

import json
import shutil
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import encoded

from demur import DemurError
from demur.base.options import TrainOptions
from demur.datasets.labels import LONE, UNSURE
from demur.datasets.resolve import DataOptions, resolve
from demur.datasets.unlabelled import every_image, prediction_inputs
from demur.fitting.inputs import open_known
from demur.images.decode import Preprocess

NAMES = ("cat", "dog", "owl")
# Each image is one grey level, which says which image it is.
SET = {
    split: [(start + index, NAMES[index % 3]) for index in range(6)]
    for split, start in (("train", 0), ("val", 50), ("test", 100))
}


def grey(level):
    return encoded(np.full((2, 2), level, np.uint8))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())


def found(dataset):
    levels = [int(Preprocess(1, 1)(dataset.source(i))[0, 0, 0]) for i in range(len(dataset))]
    return sorted(zip(levels, (dataset.classes[label] for label in dataset.labels), strict=True))


def trained(data, **options):
    return resolve(data, DataOptions(**options)).labelled("train")


def flat(folder, rows):
    """Named from 0 in every split, so that a mix-up of splits shows."""
    for index, (level, _) in enumerate(rows):
        put(folder / f"{index}.png", grey(level))
    return [(index, label) for index, (_, label) in enumerate(rows)]


def class_folders(root, name, rows):
    for level, label in rows:
        put(root / name / label / f"{level}.png", grey(level))


def doubled(root, name, rows):
    class_folders(root / name, name, rows)


def splits_in_classes(root, name, rows):
    for level, label in rows:
        put(root / label / name / f"{level}.png", grey(level))


def metadata_csv(root, name, rows):
    lines = [f"{index}.png,{label}" for index, label in flat(root / name, rows)]
    put(root / name / "metadata.csv", ["file_name,label", *lines])


def metadata_jsonl(root, name, rows):
    listed = flat(root / name / "images", rows)
    lines = [json.dumps({"file_name": f"images/{i}.png", "label": label}) for i, label in listed]
    put(root / name / "metadata.jsonl", lines)


def one_hot(root, name, rows):
    lines = [
        ", ".join([f"{index}.png", *(str(int(label == one)) for one in NAMES)])
        for index, label in flat(root / name, rows)
    ]
    put(root / name / "_classes.csv", [", ".join(["filename", *NAMES]), *lines])


def ids(root, name, rows):
    lines = [f"{index},{label}" for index, label in flat(root / f"{name}_images", rows)]
    put(root / f"{name}.csv", ["image_id,label", *lines])
    put(root / "sample_submission.csv", ["image_id,label", "0,cat"])


def appended(path, header, lines):
    put(path, [*(path.read_text().split("\n") if path.exists() else [header]), *lines])


def split_column(root, name, rows):
    for level, _ in rows:
        put(root / "images" / f"{level}.png", grey(level))
    appended(root / "labels.csv", "id,class,split", [f"{n},{label},{name}" for n, label in rows])


def split_column_over_class_folders(root, name, rows):
    class_folders(root, "", rows)
    lines = [f"{label}/{level}.png,{label},{name}" for level, label in rows]
    appended(root / "list.csv", "path,label,split", lines)


def one_table_for_split_folders(root, name, rows):
    lines = [f"{name}/{index}.png,{label}" for index, label in flat(root / name, rows)]
    appended(root / "metadata.csv", "file_name,label", lines)


def parquet(root, name, rows):
    features = {"label": {"names": NAMES, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    (root / "data").mkdir(parents=True, exist_ok=True)
    for shard, some in enumerate((rows[:2], rows[2:])):
        columns = {
            "image": [{"bytes": grey(level), "path": None} for level, _ in some],
            "label": [NAMES.index(label) for _, label in some],
        }
        path = root / f"data/{name}-0000{shard}-of-00002.parquet"
        pq.write_table(pa.table(columns, metadata=metadata), path)


WRITERS = [
    class_folders,
    doubled,
    splits_in_classes,
    metadata_csv,
    metadata_jsonl,
    one_hot,
    ids,
    split_column,
    split_column_over_class_folders,
    one_table_for_split_folders,
    parquet,
]
SPELLINGS = [
    ("train", "valid", "test"),
    ("Training", "Validation", "Testing"),
    ("train", "dev", "eval"),
    ("training_set", "val_set", "test_set"),
    ("seg_train", "seg_val", "seg_test"),
    ("TrainData", "ValData", "TestData"),
]


@pytest.mark.parametrize("write", WRITERS)
@settings(max_examples=12)
@given(
    spellings=st.sampled_from(SPELLINGS),
    labels=st.lists(st.sampled_from(NAMES), min_size=9, max_size=9),
    has_val=st.booleans(),
    wrapper=st.sampled_from(["", "archive", "pets/pets"]),
    is_zipped=st.booleans(),
)
def test_each_split_of_a_layout_has_its_own_images_and_labels(
    write, spellings, labels, has_val, wrapper, is_zipped
):
    expected = {
        split: rows[:3] + [(level, labels.pop()) for level, _ in rows[3:]]
        for split, rows in SET.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "set")
        for split, name in zip(expected, spellings, strict=True):
            if has_val or split != "val":
                write(data / wrapper, name, expected[split])
        put(data / "README.md", b"About")
        put(data / "__MACOSX/._x.png", b"")
        data = shutil.make_archive(data, "zip", data) if is_zipped else data
        assert found(resolve(data).labelled("train")) == expected["train"]
        assert found(resolve(data).labelled("test")) == expected["test"]
        validation = resolve(data).labelled("val") if "val" in resolve(data) else None
        assert (validation and found(validation)) == (expected["val"] if has_val else None)
        assert sum(map(len, prediction_inputs(data))) == 12 + 6 * has_val


def test_one_table_beside_an_unlabelled_test_folder(tmp_path):
    lines = [f"{index},{label}" for index, label in flat(tmp_path / "train", SET["train"])]
    put(tmp_path / "labels.csv", ["id,breed", *lines])
    flat(tmp_path / "test", SET["test"])
    flat(tmp_path / "train_masks", SET["val"])
    for data in (tmp_path, tmp_path / "labels.csv"):
        assert found(resolve(data).labelled("train")) == SET["train"]
    with pytest.raises(DemurError, match="test has no labels"):
        resolve(tmp_path).labelled("test")


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    ids(tmp_path, "train", SET["train"])
    flat(tmp_path / "test_images", SET["test"])
    (tmp_path / "train_images/2.png").unlink()
    assert not resolve(tmp_path).labelled("train").source(2).exists()


def test_class_folders_or_the_table_beside_them(tmp_path, capsys):
    class_folders(tmp_path, "", SET["train"])
    paths = [f"{label}/{level}.png" for level, label in SET["train"]]

    def listed(*labels):
        put(tmp_path / "list.csv", ["path,label", *map(",".join, zip(paths, labels, strict=True))])
        return found(resolve(tmp_path).labelled("train"))

    assert listed(*"012012") == SET["train"] and "Warning" not in capsys.readouterr().err
    for labels in ([*NAMES, "owl", "dog", "owl"], ["dog", "cat", "owl"] * 2, list("xxxyyy")):
        with pytest.raises(DemurError, match=r"class folders .* gives other labels"):
            listed(*labels)
        assert found(trained(tmp_path, layout="table")) == list(enumerate(labels))
        assert found(trained(tmp_path, layout="classes")) == SET["train"]


@pytest.mark.parametrize("name", ["metadata.csv", "train.csv", "list.csv"])
def test_a_stale_table_hides_no_class_folder(tmp_path, capsys, name):
    class_folders(tmp_path, "", SET["train"])
    lines = [f"{label}/{level}.png,{label}" for level, label in SET["train"] if label != "owl"]
    put(tmp_path / name, ["path,label", *lines])
    assert found(trained(tmp_path)) == SET["train"]
    put(tmp_path / name, ["path,label,group", *(f"{line},day" for line in lines)])
    with pytest.raises(DemurError, match="does not list 2 images"):
        trained(tmp_path)
    assert trained(tmp_path, layout="table").classes == ("cat", "dog")
    assert "Left out 2 images" in capsys.readouterr().err


def test_a_table_gives_class_folders_their_groups(tmp_path):
    class_folders(tmp_path, "", SET["train"])
    lines = [f"{label}/{level}.png,{label},{level // 2}" for level, label in SET["train"]]
    put(tmp_path / "list.csv", ["path,label,patient", *lines])
    assert list(trained(tmp_path, group_column="patient").groups) == list("001122")


@pytest.mark.parametrize(
    ("column", "options"),
    [("group", {}), ("lesion", {"group_column": "lesion", "label_column": "label"})],
)
@pytest.mark.parametrize("name", ["about.csv", "train_meta.csv"])
def test_groups_may_have_a_table_of_their_own(tmp_path, column, options, name):
    for level, _ in SET["train"]:
        put(tmp_path / f"images/{level}.png", grey(level))
    put(tmp_path / "labels.csv", ["image,label", *(f"{n},{label}" for n, label in SET["train"])])
    put(
        tmp_path / name,
        [f"image,{column},sex", *(f"{n},p{n // 2},{'mf'[n % 2]}" for n in (4, 3, 2, 1, 0))],
    )
    dataset = trained(tmp_path, **options)
    assert found(dataset) == SET["train"]
    assert list(dataset.groups) == ["p0", "p0", "p1", "p1", "p2", ""]
    with pytest.raises(DemurError, match="has no column 'patient'"):
        trained(tmp_path, group_column="patient")


def test_a_test_tables_named_labels_take_none_from_training(tmp_path):
    for level, _ in SET["train"] + SET["test"]:
        put(tmp_path / f"images/{level}.png", grey(level))
    rows = (f"{level},{label},p{level}" for level, label in SET["train"])
    put(tmp_path / "labels.csv", ["image,pet,group", *rows])
    put(tmp_path / "test.csv", ["image,label", *(f"{n},{label}" for n, label in SET["test"])])
    assert found(trained(tmp_path)) == SET["train"]


def test_the_table_of_test_images_needs_no_groups(tmp_path):
    for split in ("train", "test"):
        for level, _ in SET[split]:
            put(tmp_path / f"{split}/{level}.png", grey(level))
    rows = (f"{level},{label},p{level // 2}" for level, label in SET["train"])
    put(tmp_path / "train.csv", ["id,label,patient", *rows])
    put(tmp_path / "test.csv", ["id", *(str(level) for level, _ in SET["test"])])
    put(tmp_path / "ages.csv", ["id,age", *(f"{level},{level}" for level, _ in SET["train"])])
    assert len(set(trained(tmp_path, group_column="patient").groups)) == 3
    put(tmp_path / "val.csv", ["id,label,patient_id", "0,cat,p0"])
    with pytest.raises(DemurError, match=r"val\.csv has no column 'patient'"):
        resolve(tmp_path, DataOptions(group_column="patient")).labelled("val")


def test_an_export_labels_images_in_folders_of_days(tmp_path):
    for level, _ in SET["train"]:
        put(tmp_path / f"day{level // 3}/{level}.png", grey(level))
    lines = [f"day{level // 3}/{level}.png,{label}" for level, label in SET["train"]]
    put(tmp_path / "metadata.csv", ["file_name,label", *lines])
    assert found(trained(tmp_path)) == SET["train"]


@pytest.mark.parametrize(
    "content", ["Tag;Wetter\nMo;trüb".encode("cp1252"), b"id,label\n0,cat\n1,dog\n2,owl", b""]
)
def test_a_table_about_something_else_changes_nothing(tmp_path, content):
    for name in NAMES:
        flat(tmp_path / name, SET["train"])
    put(tmp_path / "about.csv", content)
    assert len(trained(tmp_path)) == 18


def test_an_unreadable_list_of_images_is_not_passed_over(tmp_path):
    class_folders(tmp_path, "", SET["train"])
    put(tmp_path / "list.csv", "path,label,split\ncat/0.png,é,test".encode("cp1252"))
    with pytest.raises(DemurError, match=r"encoding.*layout"):
        trained(tmp_path)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train", "test1"], "taken for splits"),
        (["images", "masks"], "segmentation"),
        (["JPEGImages", "SegmentationClass", "Annotations"], "segmentation"),
        (["leftImg8bit", "gtFine"], "segmentation"),
        (["train1/a", "train2/a", "test/a"], "could be the train split"),
        (["val/a", "test/a"], "no train/"),
        (["cat", "dog", "test"], "could be a split or a class"),
        (["train/a", "train/b", "new"], "could be a split or a class"),
        (["cat/train", "cat/test", "dog"], "but not 'dog'"),
        (["", "rejects"], "and more in one folder"),
        (["cat", "dog", "more/Cat"], "like those beside it"),
        (["2023/Cat", "2023/dog", "2024/cat"], "subfolders of the same names"),
        (["x/train/a", "x/train/b", "x/test/a", "y/train/a", "y/train/b"], "of the same names"),
    ],
)
def test_folders_that_are_not_classes_stop_the_run(tmp_path, names, cause):
    for name in names:
        flat(tmp_path / name, SET["train"])
    with pytest.raises(DemurError, match=cause):
        resolve(tmp_path).labelled("train")


@pytest.mark.parametrize(
    ("folders", "marks"),
    [
        (["train/images"], "train/labels/0.txt"),
        (["JPEGImages", "SegmentationClass", "SegmentationObject"], "Annotations/0.xml"),
    ],
)
def test_images_beside_text_files_without_boxes_stop_the_run(tmp_path, folders, marks):
    for name in folders:
        flat(tmp_path / name, SET["train"])
    put(tmp_path / marks, ["a cat"])
    with pytest.raises(DemurError, match="detection"):
        resolve(tmp_path).labelled("train")


def test_classes_may_be_named_after_photos_and_labels(tmp_path):
    for name in ("labels", "product photos"):
        flat(tmp_path / name, SET["train"])
    assert resolve(tmp_path).labelled("train").classes == ("labels", "product photos")


@pytest.mark.parametrize("split", ["", "train"])
def test_the_user_says_whether_shared_subfolders_are_the_classes(tmp_path, split):
    class_folders(tmp_path / split, "may", SET["train"])
    class_folders(tmp_path / split, "june", SET["val"])
    inside = "splits/" if split else ""
    with pytest.raises(DemurError, match=f"{inside}batches.*{inside}classes"):
        trained(tmp_path)
    assert found(trained(tmp_path, layout=f"{inside}batches")) == SET["train"] + SET["val"]
    assert trained(tmp_path, layout=f"{inside}classes").classes == ("june", "may")
    assert set(trained(tmp_path, group_by_folder=True).groups) == set(NAMES)
    for classes in (NAMES, ("june", "may")):
        assert resolve(tmp_path, classes=classes).labelled("train").classes == classes


def test_one_shared_subfolder_is_chance(tmp_path):
    for name in ("cat/misc", "cat/manx", "dog/misc", "dog/pug"):
        flat(tmp_path / name, SET["train"])
    assert trained(tmp_path).classes == ("cat", "dog")


def test_a_copy_of_the_set_inside_it_is_left_out(tmp_path, capsys):
    for name in ("", "pets"):
        class_folders(tmp_path, name, SET["train"])
    assert found(trained(tmp_path)) == SET["train"]
    assert "Left out 6 images" in capsys.readouterr().err
    class_folders(tmp_path, "pets", SET["val"])
    with pytest.raises(DemurError, match="with other images"):
        trained(tmp_path)


def test_splits_beside_the_class_folders(tmp_path):
    for split, name in (("train", ""), ("val", "valid"), ("test", "test")):
        class_folders(tmp_path, name, SET[split])
    assert {split: found(resolve(tmp_path).labelled(split)) for split in SET} == SET


def test_classes_may_be_called_as_splits_are(tmp_path):
    for name in ("car", "train"):
        flat(tmp_path / name, SET["train"])
    assert trained(tmp_path).classes == ("car", "train")
    flat(tmp_path / "test", SET["train"])
    names = ("car", "test", "train")
    assert trained(tmp_path, layout="classes").classes == names
    assert resolve(tmp_path, classes=names).labelled("test").classes == names


@pytest.mark.parametrize(
    "name", ["no_label", "_unlabeled", "Unlabelled images", "to label", LONE, UNSURE]
)
def test_a_folder_of_unlabelled_images_is_left_out_and_counted(tmp_path, capsys, name):
    class_folders(tmp_path, "", SET["train"])
    flat(tmp_path / name, SET["val"][:4])
    assert found(trained(tmp_path)) == SET["train"]
    assert "Left out 4 images without a label" in capsys.readouterr().err
    assert name in trained(tmp_path, unlabelled="").classes
    assert name in resolve(tmp_path, classes=[name, *NAMES]).labelled("test").classes


@pytest.mark.parametrize("inside", ["", "good"])
def test_good_images_have_their_splits_inside_a_wrapper_too(tmp_path, inside):
    for split, count in (("train", 5), ("val", 2)):
        flat(tmp_path / "download/parts" / split / inside, SET[split][:count])
    training, validation = open_known(tmp_path, TrainOptions(one_class=True))
    assert found(training) == [(level, "good") for level in range(5)]
    assert found(validation) == [(50, "good"), (51, "good")]


def test_a_chosen_layout_that_is_not_there_is_refused(tmp_path):
    class_folders(tmp_path, "", SET["train"])
    for layout in ("table", "splits", "class-splits", "batches"):
        with pytest.raises(DemurError, match="is not laid out as"):
            trained(tmp_path, layout=layout)


def test_endless_nesting_is_refused(tmp_path):
    put(tmp_path.joinpath(*"d" * 150, "0.png"), grey(0))
    for read in (trained, every_image):
        with pytest.raises(DemurError, match="nested more than 128 deep"):
            read(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("Data/Images/Anomaly/{}.jpg", "Data/Masks/Anomaly/{}.png"),
        ("Imgs/{}.jpg", "lung mask images/{}_mask.png"),
        ("scan ({}).png", "scan ({})_mask_1.png"),
        ("day/{}.jpg", "day/{}-GT.png"),
    ],
)
def test_masks_inside_class_folders_are_left_out(tmp_path, capsys, image, mask):
    for level, name in SET["train"]:
        put(tmp_path / name / image.format(level), grey(level))
        put(tmp_path / name / mask.format(level), grey(255))
    assert found(resolve(tmp_path).labelled("train")) == SET["train"]
    assert "Left out 6 images as the masks" in capsys.readouterr().err


def test_photos_of_masks_stay(tmp_path):
    names = ["bare/1.png", "worn/1_mask.png", "gear/gloves/1.png", "gear/masks/1.png"]
    for level, name in enumerate(names):
        put(tmp_path / name, grey(level))
    assert len(resolve(tmp_path).labelled("train")) == len(names)


def test_classes_that_sound_like_splits_stay_classes(tmp_path):
    for name in ("bullet_train/red", "test_tube/glass"):
        flat(tmp_path / name, SET["train"])
    assert resolve(tmp_path).labelled("train").classes == ("bullet_train", "test_tube")


def test_a_lone_class_of_the_model_is_no_wrapper(tmp_path):
    class_folders(tmp_path, "pets", SET["train"])
    assert resolve(tmp_path, classes=["pets", "cars"]).labelled("test").classes == ("pets",)


def test_a_zip_names_its_files_and_is_unpacked_again_when_the_cache_lost_one(tmp_path):
    class_folders(tmp_path / "set", "", SET["train"])
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    dataset = every_image(archive)
    assert dataset.path(0) == f"{archive}/cat/0.png"
    dataset.source(0).unlink()
    assert found(resolve(archive).labelled("train")) == SET["train"]


def test_a_zip_is_read_whole_when_the_cache_is_deleted_after_it_was_opened(tmp_path):
    class_folders(tmp_path / "set", "", SET["train"])
    dataset = resolve(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")).labelled(
        "train"
    )
    shutil.rmtree(dataset.archive.folder.parent.parent)
    assert found(dataset) == SET["train"]


def test_a_zip_from_macos_keeps_its_class_names(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as archive:
        archive.writestr("XXXXXX/0.png", grey(0))
        archive.writestr("dog/1.png", grey(1))
    path.write_bytes(path.read_bytes().replace(b"XXXXXX", "写真".encode()))
    assert found(resolve(path).labelled("train")) == [(0, "写真"), (1, "dog")]


@pytest.mark.parametrize(("name", "encoding"), [("Größe", "cp850"), ("брак", "cp866")])
def test_a_zip_from_windows_needs_its_encoding_or_a_unicode_field(tmp_path, name, encoding):
    raw = f"{name}/0.png".encode(encoding)
    field = b"\1" + struct.pack("<I", zlib.crc32(raw)) + f"{name}/0.png".encode()

    def packed(extra):
        member = zipfile.ZipInfo("X" * len(raw))
        member.extra = extra
        with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as archive:
            archive.writestr(member, grey(0))
        path.write_bytes(path.read_bytes().replace(b"X" * len(raw), raw))
        return path

    with pytest.raises(DemurError, match="encoding"):
        trained(packed(b""))
    assert trained(packed(b""), encoding=encoding).classes == (name,)
    assert trained(packed(struct.pack("<HH", 0x7075, len(field)) + field)).classes == (name,)


def test_a_zip_is_unpacked_no_further_than_its_images_and_for_its_owner(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMUR_CACHE", str(cache := tmp_path / "cache"))
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cat/no extension", grey(0))
        archive.writestr("backup.bin", bytes(40_000_000))
    assert found(trained(path)) == [(0, "cat")]
    assert sum(one.stat().st_size for one in cache.rglob("*") if one.is_file()) < 1000
    assert (cache / "archives").stat().st_mode & 0o077 == 0
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cat/1.png", bytes(40_000_000))
    with pytest.raises(DemurError, match="100 times its size"):
        trained(path)


def test_an_unusable_zip_names_the_cause(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as archive:
        archive.writestr("../a/0.png", grey(0))
    with pytest.raises(DemurError, match="lies outside it"):
        resolve(path).labelled("train")
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(DemurError, match="cut off"):
        resolve(path).labelled("train")


def test_listing_does_as_much_work_for_each_class_however_many_there_are(tmp_path, monkeypatch):
    for index in range(200):
        put(tmp_path / f"class{index}/{index}.png", b"")
    calls, real = [], Path.resolve
    monkeypatch.setattr(Path, "resolve", lambda path: calls.append(path) or real(path))
    assert len(resolve(tmp_path).labelled("train").classes) == 200
    assert len(calls) < 5 * 200
