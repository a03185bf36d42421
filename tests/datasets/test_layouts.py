"""Folders and archives as tools export them."""

import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import encoded

from demur import DemurError
from demur.datasets.sources import open_inputs, open_labelled, open_unlabelled, open_validation
from demur.images.decode import Preprocess

NAMES = ("cat", "dog", "owl")
# Each image is one grey level, which says which image it is.
SET = {
    part: [(start + index, NAMES[index % 3]) for index in range(6)]
    for part, start in (("train", 0), ("val", 50), ("test", 100))
}


def grey(level):
    return encoded(np.full((2, 2), level, np.uint8))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())


def found(dataset):
    levels = [int(Preprocess(1, 1)(dataset.source(i))[0, 0, 0]) for i in range(len(dataset))]
    return sorted(zip(levels, (dataset.classes[label] for label in dataset.labels), strict=True))


def flat(folder, rows):
    """Named from 0 in every part, so that a mix-up of parts shows."""
    for index, (level, _) in enumerate(rows):
        put(folder / f"{index}.png", grey(level))
    return [(index, label) for index, (_, label) in enumerate(rows)]


def class_folders(root, name, rows):
    for level, label in rows:
        put(root / name / label / f"{level}.png", grey(level))


def doubled(root, name, rows):
    class_folders(root / name, name, rows)


def parts_in_classes(root, name, rows):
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


def one_table_for_part_folders(root, name, rows):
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
    parts_in_classes,
    metadata_csv,
    metadata_jsonl,
    one_hot,
    ids,
    split_column,
    split_column_over_class_folders,
    one_table_for_part_folders,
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
def test_each_part_of_a_layout_has_its_own_images_and_labels(
    write, spellings, labels, has_val, wrapper, is_zipped
):
    expected = {
        part: rows[:3] + [(level, labels.pop()) for level, _ in rows[3:]]
        for part, rows in SET.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "set")
        for part, name in zip(expected, spellings, strict=True):
            if has_val or part != "val":
                write(data / wrapper, name, expected[part])
        put(data / "README.md", b"About")
        put(data / "__MACOSX/._x.png", b"")
        data = shutil.make_archive(data, "zip", data) if is_zipped else data
        assert found(open_labelled(data, "train")) == expected["train"]
        assert found(open_labelled(data, "test")) == expected["test"]
        validation = open_validation(data)
        assert (validation and found(validation)) == (expected["val"] if has_val else None)
        assert sum(map(len, open_inputs(data))) == 12 + 6 * has_val


def test_one_table_beside_an_unlabelled_test_folder(tmp_path):
    lines = [f"{index},{label}" for index, label in flat(tmp_path / "train", SET["train"])]
    put(tmp_path / "labels.csv", ["id,breed", *lines])
    flat(tmp_path / "test", SET["test"])
    flat(tmp_path / "train_masks", SET["val"])
    for data in (tmp_path, tmp_path / "labels.csv"):
        assert found(open_labelled(data, "train")) == SET["train"]
    with pytest.raises(DemurError, match="test has no labels"):
        open_labelled(tmp_path, "test")


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    ids(tmp_path, "train", SET["train"])
    flat(tmp_path / "test_images", SET["test"])
    (tmp_path / "train_images/2.png").unlink()
    assert not open_labelled(tmp_path, "train").source(2).exists()


def test_class_folders_or_the_table_beside_them(tmp_path, capsys):
    class_folders(tmp_path, "", SET["train"])
    paths = [f"{label}/{level}.png" for level, label in SET["train"]]

    def listed(*labels):
        put(tmp_path / "list.csv", ["path,label", *map(",".join, zip(paths, labels, strict=True))])
        return found(open_labelled(tmp_path, "train"))

    assert listed(*"012012") == SET["train"] and capsys.readouterr().err == ""
    assert listed(*NAMES, "owl", "dog", "owl") == SET["train"]
    assert "labels some images otherwise" in capsys.readouterr().err
    with pytest.raises(DemurError, match=r"both class folders .* and other labels"):
        listed(*"xxxyyy")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train", "test1"], "splits, not classes"),
        (["images", "masks"], "segmentation"),
        (["JPEGImages", "SegmentationClass", "Annotations"], "segmentation"),
        (["leftImg8bit", "gtFine"], "segmentation"),
        (["train1/a", "train2/a", "test/a"], "could be the train split"),
        (["val/a", "test/a"], "no train/"),
    ],
)
def test_folders_that_are_not_classes_stop_the_run(tmp_path, names, cause):
    for name in names:
        flat(tmp_path / name, SET["train"])
    with pytest.raises(DemurError, match=cause):
        open_labelled(tmp_path, "train")


@pytest.mark.parametrize(
    ("folders", "marks"),
    [
        (["train/images"], "train/labels/0.txt"),
        (["JPEGImages", "SegmentationClass", "SegmentationObject"], "Annotations/0.xml"),
    ],
)
def test_images_beside_text_files_of_boxes_stop_the_run(tmp_path, folders, marks):
    for name in folders:
        flat(tmp_path / name, SET["train"])
    put(tmp_path / marks, ["0 0.5 0.5 0.2 0.2"])
    with pytest.raises(DemurError, match="detection"):
        open_labelled(tmp_path, "train")


def test_classes_may_be_named_after_photos_and_labels(tmp_path):
    for name in ("labels", "product photos"):
        flat(tmp_path / name, SET["train"])
    assert open_labelled(tmp_path, "train").classes == ("labels", "product photos")


def test_copies_of_the_set_are_noticed(tmp_path, capsys):
    for name in ("colour", "grey"):
        class_folders(tmp_path / "a", name, SET["train"])
    open_labelled(tmp_path / "a", "train")
    assert "splits or copies" in capsys.readouterr().err

    for name in ("", "pets"):
        class_folders(tmp_path / "b", name, SET["train"])
    assert found(open_labelled(tmp_path / "b", "train")) == SET["train"]
    assert "it is a copy" in capsys.readouterr().err

    shutil.copytree(tmp_path / "a/grey/cat", tmp_path / "a/grey/cat - Copy")
    open_labelled(tmp_path / "a/grey", "train")
    assert "copies of each other" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("Imgs/{}.jpg", "lung mask images/{}_mask.png"),
        ("scan ({}).png", "scan ({})_mask_1.png"),
        ("day/{}.jpg", "day/{}-GT.png"),
    ],
)
def test_masks_inside_class_folders_are_left_out(tmp_path, capsys, image, mask):
    for level, name in SET["train"]:
        put(tmp_path / name / image.format(level), grey(level))
        put(tmp_path / name / mask.format(level), grey(255))
    assert found(open_labelled(tmp_path, "train")) == SET["train"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "Left out the masks" in warning


def test_photos_of_masks_stay(tmp_path):
    names = ["bare/1.png", "worn/1_mask.png", "gear/gloves/1.png", "gear/masks/1.png"]
    for level, name in enumerate(names):
        put(tmp_path / name, grey(level))
    assert len(open_labelled(tmp_path, "train")) == len(names)


def test_classes_that_sound_like_parts_stay_classes(tmp_path):
    for name in ("bullet_train/red", "test_tube/glass"):
        flat(tmp_path / name, SET["train"])
    assert open_labelled(tmp_path, "train").classes == ("bullet_train", "test_tube")


def test_a_lone_class_of_the_model_is_no_wrapper(tmp_path):
    class_folders(tmp_path, "pets", SET["train"])
    assert open_labelled(tmp_path, "test", classes=["pets", "cars"]).classes == ("pets",)


def test_a_zip_names_its_files_and_is_unpacked_again_when_the_cache_lost_one(tmp_path):
    class_folders(tmp_path / "set", "", SET["train"])
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    dataset = open_unlabelled(archive)
    assert dataset.path(0) == f"{archive}/cat/0.png"
    dataset.source(0).unlink()
    assert found(open_labelled(archive, "train")) == SET["train"]


def test_a_zip_is_read_whole_when_the_cache_is_deleted_after_it_was_opened(tmp_path):
    class_folders(tmp_path / "set", "", SET["train"])
    dataset = open_labelled(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set"), "train")
    shutil.rmtree(dataset.archive.folder.parent)
    assert found(dataset) == SET["train"]


def test_a_zip_from_macos_keeps_its_class_names(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as archive:
        archive.writestr("XXXXXX/0.png", grey(0))
        archive.writestr("dog/1.png", grey(1))
    path.write_bytes(path.read_bytes().replace(b"XXXXXX", "写真".encode()))
    assert found(open_labelled(path, "train")) == [(0, "写真"), (1, "dog")]


def test_an_unusable_zip_names_the_cause(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as archive:
        archive.writestr("../a/0.png", grey(0))
    with pytest.raises(DemurError, match="lies outside it"):
        open_labelled(path, "train")
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(DemurError, match="cut off"):
        open_labelled(path, "train")


def test_listing_does_as_much_work_for_each_class_however_many_there_are(tmp_path, monkeypatch):
    for index in range(200):
        put(tmp_path / f"class{index}/{index}.png", b"")
    calls, resolve = [], Path.resolve
    monkeypatch.setattr(Path, "resolve", lambda path: calls.append(path) or resolve(path))
    assert len(open_labelled(tmp_path, "train").classes) == 200
    assert len(calls) < 5 * 200
