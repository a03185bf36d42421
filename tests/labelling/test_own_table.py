"""A table of labels that was not written by the page."""

import pytest
from support import write_classes

from demur import DemurError
from demur.datasets.resolve import resolve
from demur.labelling import table
from demur.labelling.labels import Labels


@pytest.fixture
def opened(tmp_path):
    images = sorted(write_classes(tmp_path, 3, ["a", "b"]).glob("*/*"))

    def with_rows(*rows):
        (tmp_path / table.NAME).write_text("\n".join(["path,label,refuse", *rows]))
        return Labels(tmp_path / table.NAME, images)

    return with_rows


def test_other_spellings_of_paths_and_of_no(opened, tmp_path):
    rows = "./a/0.png,x,no", "a\\1.png,x,", f"{tmp_path}/a/2.png,,TRUE", "b/0.png,,False"
    labels = opened(*rows)
    assert labels.of == {0: "x", 1: "x", 2: table.REFUSED} and not labels.about_absent
    labels.give([0], "y")
    assert labels.path.read_text().split()[1:] == ["a/0.png,y,", "a/1.png,x,", "a/2.png,,yes"]


@pytest.mark.parametrize("rows", [["a/0.png,x,yes"], ["a/0.png,x,", "./a/0.png,y,"]])
def test_a_contradiction_is_named_rather_than_overwritten(opened, rows):
    with pytest.raises(DemurError, match="several labels, or is refused too"):
        opened(*rows)


def test_rows_without_an_image_are_counted(opened):
    assert "2 rows" in opened("a/0.png,x,", "c/0.png,y,", "c/1.png,y,").about_absent


def test_the_table_is_never_written_under_another_formats_name(tmp_path):
    with pytest.raises(DemurError, match=r"must end in \.csv"):
        table.place_for(tmp_path, tmp_path / "m.demur", tmp_path / "labels.xlsx")


@pytest.mark.parametrize("rows", [["a/0.png,x,", "b/0.png,y,"], ["a/0.png,a,", "b/0.png,,yes"]])
def test_class_folders_do_not_overrule_typed_labels(opened, rows, tmp_path):
    opened(*rows)
    with pytest.raises(DemurError, match="has class folders"):
        resolve(tmp_path)
