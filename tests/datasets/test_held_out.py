"""However data says which images are for testing, they stay out of training."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import encoded

from demur import DemurError
from demur.datasets.resolve import DataOptions, resolve

ROWS = [(f"{'ab'[n % 2]}/{n}.png", "ab"[n % 2], "test" if n >= 8 else "train") for n in range(12)]
SPLITS = {"train": list(range(8)), "test": list(range(8, 12))}


def put(path, lines=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = encoded(np.zeros((8, 8), np.uint8))
    path.write_bytes(image if lines is None else "\n".join(lines).encode())
    return path


def table(file, header, rows):
    return put(file, [header, *(",".join(map(str, row)) for row in rows)])


def numbers(data, **options):
    splits = resolve(data, DataOptions(**options))
    sets = {split: splits.labelled(split) for split in ("train", "test")}
    return {
        split: sorted(int(Path(one.file(row)).stem) for row in range(len(one)))
        for split, one in sets.items()
    }


@pytest.mark.parametrize("labels", ["folders", "labels.csv"])
@pytest.mark.parametrize("kind", ["two lists", "one list", "labelled list", "split.csv"])
def test_a_split_in_a_table_of_its_own(labels, kind, tmp_path):
    rows = ROWS if labels == "folders" else [(f"images/{p[2:]}", *rest) for p, *rest in ROWS]
    for path, *_ in rows:
        put(tmp_path / path)
    if labels != "folders":
        table(tmp_path / labels, "path,label", [row[:2] for row in rows])
    if kind == "split.csv":
        table(tmp_path / kind, "path,split", [row[::2] for row in rows])
    for split in {"two lists": ("train", "test"), "split.csv": ()}.get(kind, ("test",)):
        columns = ["path", "label"][: 1 + (kind == "labelled list")]
        own = [row[: len(columns)] for row in rows if row[2] == split]
        table(tmp_path / f"{split}.csv", ",".join(columns), own)
    if (labels, kind) == ("folders", "split.csv"):
        with pytest.raises(DemurError, match="has no labels"):
            numbers(tmp_path)
    else:
        assert numbers(tmp_path) == SPLITS
    if labels == "folders":
        assert len(numbers(tmp_path, layout="classes")["train"]) == 12


def test_a_list_of_every_image_sets_none_aside(tmp_path):
    table(tmp_path / "test.csv", "path", [[put(tmp_path / row[0])] for row in ROWS])
    assert numbers(tmp_path)["test"] == list(range(12))


def test_a_lone_test_folder_in_each_class(tmp_path):
    for path, _, split in ROWS:
        put(tmp_path / path.replace("/", "/test/" if split == "test" else "/"))
    assert numbers(tmp_path) == SPLITS


def test_a_test_folder_in_only_some_classes_is_refused_and_numbered_ones_are_nested(tmp_path):
    for path in ("a/test1/0.png", "a/test2/1.png", "b/2.png", "c/valid/3.png"):
        put(tmp_path / path)
    assert numbers(tmp_path)["train"] == [0, 1, 2, 3]
    put(tmp_path / "b/test/4.png")
    with pytest.raises(DemurError, match="Some classes"):
        numbers(tmp_path)


@pytest.mark.parametrize("name", ["0", "0.png"])
def test_the_ids_of_a_missing_test_folder_set_no_training_image_aside(name, tmp_path):
    for path, *_ in ROWS:
        put(tmp_path / "train" / path)
    table(tmp_path / "test.csv", "id", [[name]])
    assert len(resolve(tmp_path).labelled("train")) == 12


def test_a_table_has_the_splits_of_its_folders_unless_it_is_a_split_itself(tmp_path):
    rows = [(put(tmp_path / "test" / split / path), label) for path, label, split in ROWS]
    every = table(tmp_path / "all.csv", "path,label", rows)
    assert numbers(every) == SPLITS
    whole = table(tmp_path / "fold1_train.csv", "path,label", rows)
    typed = table(tmp_path / "typed.csv", "path,label,refuse", rows)
    for found in (
        *map(numbers, (whole, typed, pd.read_csv(every))),
        numbers(every, split_column=""),
    ):
        assert found["train"] == list(range(12))


def test_classes_that_are_called_as_splits_are_no_splits(tmp_path):
    rows = [(put(tmp_path / split / path[2:]), split) for path, _, split in ROWS]
    assert len(numbers(table(tmp_path / "all.csv", "path,label", rows))["train"]) == 12


@pytest.mark.parametrize("name", ["data_split", "Train/Test", "fold", "stage"])
def test_a_column_of_splits_may_have_any_name(name, tmp_path):
    rows = [(put(tmp_path / path), *rest) for path, *rest in ROWS]
    assert numbers(table(tmp_path / "all.csv", f"path,label,{name}", rows)) == SPLITS


def test_missing_test_images_are_not_replaced_by_training_images(tmp_path):
    for number in range(8):
        put(tmp_path / f"train/{number}.png")
    rows = [(number % 8, label, split) for number, (_, label, split) in enumerate(ROWS)]
    test = resolve(table(tmp_path / "all.csv", "id,label,split", rows)).labelled("test")
    assert not any(Path(test.file(row)).exists() for row in range(4))


@pytest.mark.parametrize(
    "entries",
    [
        "train: images/mon\ntest: images/tue",
        "path: ../datasets/set\ntrain: images/mon\ntest: [images/tue]",
        "train: /content/set/images/mon\ntest: C:\\set\\images\\tue",
        "train: mon.txt\ntest: tue.txt",
    ],
)
def test_yolos_splits_go_by_paths_and_leave_unlisted_photos_out(entries, tmp_path, caplog):
    for day, count in (("mon", 4), ("tue", 3), ("wed", 2)):
        for number in range(count):
            put(tmp_path / f"images/{day}/{number}.png")
            put(tmp_path / f"labels/{day}/{number}.txt", [f"{number % 2} 0.5 0.5 0.5 0.5"])
        put(tmp_path / f"{day}.txt", [f"./images/{day}/{number}.png" for number in range(count)])
    found = numbers(put(tmp_path / "data.yaml", [entries, "names: [a, b]"]))
    assert found == {"train": [0, 1, 2, 3], "test": [0, 1, 2]}
    assert "2 images that no split lists" in caplog.text


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "images/{}.png", "data.yaml": "names: [a]\ntest: ../val/images"},
        {"train.txt": "elsewhere/{}.png"},
        {"trainval.txt": "{}", "Segmentation/train.txt": "0"},
    ],
)
def test_the_list_that_names_a_photo_most_exactly_gives_its_split(lists, tmp_path):
    for number in range(12):
        put(tmp_path / f"images/{number}.png"), put(tmp_path / f"elsewhere/{number}.png")
        put(tmp_path / f"labels/{number}.txt", ["0 0.5 0.5 0.5 0.5"])
    put(tmp_path / "test.txt", map(str, SPLITS["test"]))
    for name, line in lists.items():
        put(tmp_path / name, dict.fromkeys(map(line.format, SPLITS["train"])))
    assert numbers(tmp_path, layout="yolo") == SPLITS


def test_a_zipped_folder_is_no_label_for_a_model_of_one_class(tmp_path):
    put(tmp_path / "monday/0.png")
    zipped = shutil.make_archive(tmp_path / "monday", "zip", tmp_path, "monday")
    assert resolve(zipped, classes=["good"]).labelled("train").classes == ("good",)
