import csv
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import encoded, tinted

from demur import DemurError
from demur.datasets.resolve import resolve
from demur.labelling import table
from demur.labelling.labels import Labels
from demur.labelling.table import REFUSED

CLASSES = [
    "NA",
    "unsure",
    "None",
    "?",
    "-1",
    "0",
    "1",
    "[1, 2]",
    '{"a": 1}',
    "=1+1",
    'a,"b";',
    "猫",
]
FILES = ["=a.png", " b.png", "c,'d\".png", "e%20f.png", "e f.png", "g\\h.png", "猫.png", "-1.png"]
if sys.platform == "linux":
    FILES += ["i\nj.png", "k.png ", os.fsdecode(b"\xe9.png"), "\u202el.png"]


def write(folder, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_bytes(encoded(tinted(1)[0][0]))
    return [folder / name for name in names]


@pytest.mark.parametrize("place", ["photos", "."])
def test_train_reads_any_name_back_and_no_refused_image(tmp_path, place):
    *images, refused, _ = write(tmp_path / "photos", [*FILES, "refused.png", "open.png"])
    path, given = tmp_path / place / table.NAME, dict(zip(images, CLASSES, strict=False))
    labels = Labels(path, [*images, refused])
    for number, name in enumerate([*given.values(), REFUSED]):
        labels.give([number], name and labels.class_called(name))
    found = resolve(tmp_path / place).labelled("train")
    read = {found.source(row): found.classes[found.labels[row]] for row in range(len(found))}
    assert read == given
    assert Labels(path, [*images, refused]).of == labels.of
    with path.open(encoding="utf-8") as file:
        assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(file) for cell in row)


def test_each_step_is_on_disk_and_can_be_taken_back(tmp_path):
    images, path = write(tmp_path, ["a.png", "b.png"]), tmp_path / table.NAME
    labels, steps = Labels(path, images), [{}]
    for numbers, label in (([0, 1], "cat"), ([1], REFUSED), ([0], None)):
        labels.give(numbers, label)
        steps.append(Labels(path, images).of)
    assert steps == [{}, {0: "cat", 1: "cat"}, {0: "cat", 1: REFUSED}, {1: REFUSED}]
    for step, wanted in [(labels.undo, one) for one in steps[2::-1]] + [(labels.redo, steps[1])]:
        step()
        assert Labels(path, images).of == wanted


def test_rows_of_absent_images_and_of_another_session_are_kept(tmp_path):
    images, path = write(tmp_path, ["a.png", "b.png", "c.png"]), tmp_path / table.NAME
    first, second = Labels(path, images), Labels(path, images[1:])
    first.give([0], "cat")
    second.give([0], "dog")
    first.give([2], "cow")
    assert Labels(path, images).of == {0: "cat", 1: "dog", 2: "cow"}


def test_two_runs_at_once_lose_no_label(tmp_path):
    images, path = [tmp_path / f"{number}.png" for number in range(120)], tmp_path / table.NAME

    def label(first):
        labels = Labels(path, images)
        for number in range(first, len(images), 2):
            labels.give([number], "cat")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(label, (0, 1)))
    assert len(Labels(path, images).of) == len(images) and list(tmp_path.iterdir()) == [path]


def test_a_table_beside_the_model_is_picked_up_once_the_folder_can_be_written(tmp_path):
    images = write(tmp_path / "photos", ["a.png"])
    Labels(beside := tmp_path / "m-labels.csv", images).give([0], "cat")
    assert table.place_for(tmp_path / "photos", tmp_path / "m.demur", None) == beside
    other = write(tmp_path / "other", ["a.png"])[0].parent
    assert table.place_for(other, tmp_path / "m.demur", None) == other / table.NAME
    beside.write_text("path,label\nother/a.png,cat\n")
    assert table.place_for(other, tmp_path / "m.demur", None) == other / table.NAME


def test_a_renamed_class_keeps_its_place_and_a_models_class_its_name(tmp_path):
    labels = Labels(tmp_path / table.NAME, write(tmp_path, FILES[:3]), ["glass"])
    for number, name in enumerate(["glass", "tin", "paper"]):
        labels.give([number], name)
    labels.rename("tin", "metal")
    assert labels.classes == ["glass", "metal", "paper"]
    labels.undo()
    assert labels.classes == ["glass", "tin", "paper"]
    with pytest.raises(DemurError, match="'glass' is a class of the model"):
        labels.rename("glass", "bottle")


def test_a_table_that_a_spreadsheet_saved_again_is_picked_up(tmp_path):
    images, path = write(tmp_path, ["a.png", "b.png"]), tmp_path / table.NAME
    path.write_bytes(b"\xef\xbb\xbfpath;label;refuse\r\na.png;cat;\r\nb.png;;yes\r\n")
    assert Labels(path, images).of == {0: "cat", 1: REFUSED}


def test_a_users_table_is_never_replaced(tmp_path):
    images, path, theirs = (
        write(tmp_path, ["a.png"]),
        tmp_path / table.NAME,
        "path,label\na.png,x\n",
    )
    labels = Labels(path, images)
    path.write_text(theirs)
    with pytest.raises(DemurError, match="--labels"):
        table.place_for(tmp_path, tmp_path / "m.demur", None)
    with pytest.raises(DemurError, match="would replace"):
        labels.give([0], "cat")
    assert path.read_text() == theirs and not labels.of and not labels.can_undo


def test_a_name_is_one_that_train_keeps(tmp_path):
    labels = Labels(tmp_path / table.NAME, [], ["Cat", "1"])
    assert [labels.class_called(one) for one in (" cat", "01", "a  b")] == ["Cat", "1", "a b"]
    for name in (" ", "a\x1b", "\ud800", "x" * 201):
        with pytest.raises(DemurError, match="A name takes"):
            labels.class_called(name)
