"""Tables of images, and the labels in them."""

import csv
import io
import tempfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demur import DemurError
from demur.base.text import reading_as
from demur.datasets.dataset import Dataset
from demur.datasets.sources import open_labelled, open_unlabelled, open_validation


def labels_of(dataset):
    return [dataset.classes[label] for label in dataset.labels]


def read(folder, content, part="train", name="list.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_labelled(folder / name, part)


def listing(labels):
    return "path,label\n" + "".join(f"{i}.png,{label}\n" for i, label in enumerate(labels))


LABELS = st.sampled_from(["cat", "big, dog", 'a "b"', "кошка", "猫", "a;b", "=1+1", "7", "x|y"])
NOTES = st.sampled_from(["", "ok", '5" wide', "dark, blurry", "two\nlines", '"', "a\tb"])


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(LABELS, NOTES, st.booleans()), min_size=1, max_size=8),
    order=st.permutations(range(4)),
    names=st.sampled_from([("path", "label"), ("File Name", "CLASS"), ("image_id", "target")]),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from(["", "Export of 3 May\n\n", 'The "final list\n']),
)
def test_any_table_that_a_csv_writer_saves_is_read_back(
    rows, order, names, delimiter, quoting, ending, encoding, title
):
    rows = [("cat", "", False), *rows]
    table = [[*names, "note", "split"]] + [
        [f"{i}.png", label, note, "test" if is_test else "train"]
        for i, (label, note, is_test) in enumerate(rows)
    ]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending)
    writer.writerows([cells[index] for index in order] for cells in table)
    with tempfile.TemporaryDirectory() as folder:
        dataset = read(Path(folder), (title + text.getvalue()).encode(encoding))
    expected = [(f"{i}.png", label) for i, (label, _, is_test) in enumerate(rows) if not is_test]
    assert list(zip((p.name for p in dataset.items), labels_of(dataset), strict=True)) == expected


@settings(max_examples=100)
@given(
    notes=st.lists(st.sampled_from(["", "ok", '"blurry', '5"', '"a" b']), min_size=2, max_size=8),
    suffix=st.sampled_from([".png", ""]),
    column=st.integers(0, 2),
)
def test_stray_quotes_never_lose_a_row_in_silence(notes, suffix, column):
    def line(path, label, note):
        cells = [path, label]
        return ",".join([*cells[:column], note, *cells[column:]])

    lines = [line("path", "label", "note")]
    lines += [line(f"{i}{suffix}", "cat", note) for i, note in enumerate(notes)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert len(read(Path(folder), "\n".join(lines))) == len(notes)
        except DemurError as error:
            opened_at = notes.index('"blurry') + 2
            assert f"line {opened_at}:" in str(error) and "quote" in str(error)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["кошка", "собака", "лошадь"]),
        ("cp932", ["キズ", "汚れ", "正常"]),
        ("cp1252", ["rayé", "cassé", "Größe"]),
    ],
)
def test_a_guessed_encoding_is_named(tmp_path, capsys, encoding, names):
    assert labels_of(read(tmp_path, listing(names * 4).encode(encoding))) == names * 4
    assert f"encoding {encoding}, which gives '{names[0]}'" in capsys.readouterr().err


def test_a_given_encoding_is_obeyed(tmp_path, capsys):
    content = listing(["kočka", "kůň"]).encode("cp1250")
    with reading_as("windows-1250"):
        assert labels_of(read(tmp_path, content)) == ["kočka", "kůň"]
    assert capsys.readouterr().err == ""
    with pytest.raises(DemurError, match="is not utf-8 text"), reading_as("utf-8"):
        read(tmp_path, content)
    with pytest.raises(DemurError, match="Unknown encoding 'rot13'"), reading_as("rot13"):
        pass


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["1", "1.0", "01", "10", "1.5"], ["1", "1", "1", "10", "1.5"]),
        (["Cat", "cat ", "cat", "cat", "dog"], ["cat"] * 4 + ["dog"]),
        (["big cat", "big  cat", "big\xa0cat", "big cat\0"], ["big cat"] * 4),
        (["A", "a", "1.1", "1.10"], ["A", "a", "1.1", "1.10"]),
    ],
)
def test_spellings_of_one_label_are_one_class(tmp_path, capsys, written, meant):
    assert labels_of(read(tmp_path, listing(written))) == meant
    assert labels_of(Dataset.of("set", [b""] * len(written), written)) == meant
    assert "Warning" in capsys.readouterr().err


def test_a_test_set_may_spell_the_classes_another_way():
    dataset = Dataset.of("set", [b""] * 4, ["Cat", "2.0", "a", "owl"])
    assert dataset.labels_among(["2", "A", "cat"]).tolist() == [2, 0, -1, -1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (listing(["cat", "NA"]), "line 3: the label 'NA' marks a missing value"),
        (listing(["cat", "#N/A"]), "missing value"),
        ("file,cat,dog\na.png,1,0\nb.png,1,1\n", "line 3 has the labels 'cat', 'dog'"),
        ("file,cat,dog\na.png,1,0\nb.png,0,0\n", "line 3: the label is empty"),
        ("path,label,split\na.png,x,train\nb.png,y,tset\n", "line 3: the split 'tset'"),
    ],
)
def test_an_ambiguous_row_is_named(tmp_path, content, cause):
    with pytest.raises(DemurError, match=cause):
        read(tmp_path, content)


def test_a_split_column(tmp_path, capsys):
    content = "path,label,Split\na,x,Train\nb,y,validation\nc,,TEST\n"
    assert labels_of(read(tmp_path, content)) == ["x"]
    assert labels_of(open_validation(tmp_path / "list.csv")) == ["y"]
    assert len(open_unlabelled(tmp_path / "list.csv")) == 3
    assert len(read(tmp_path, "path,label,split\na,x,0\nb,y,1\n")) == 2
    assert "every row is used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "is_doubted"),
    [("is_valid", True), ("isTest", True), ("is_training_image", True), ("is_blurred", False)],
)
def test_a_flag_that_may_be_a_split_is_named(tmp_path, capsys, name, is_doubted):
    assert len(read(tmp_path, f"path,label,{name}\na,x,True\nb,y,False\n")) == 2
    assert (f"'{name}' is not taken as a split" in capsys.readouterr().err) == is_doubted


@pytest.mark.parametrize(("labels", "is_doubted"), [([-1, 0, 1], True), ([-1, 1], False)])
def test_minus_one_may_mean_no_label_where_classes_count_from_zero(
    tmp_path, capsys, labels, is_doubted
):
    assert labels_of(read(tmp_path, listing(labels))) == list(map(str, labels))
    assert ("'-1' counts as a class" in capsys.readouterr().err) == is_doubted


def test_a_lone_other_column_is_the_label(tmp_path, capsys):
    assert labels_of(read(tmp_path, "id,has_cactus\na,1\nb,0\nc,1\nd,1\n")) == list("1011")
    assert "'has_cactus' was taken" in capsys.readouterr().err


@pytest.mark.parametrize("cell", ["007", "7", "007.jpg", "a/007.jpg", "C:\\old\\img\\a\\007.jpg"])
def test_an_image_is_found_by_its_id_or_an_old_path(tmp_path, cell):
    (image := tmp_path / "img/a/007.jpg").parent.mkdir(parents=True)
    image.touch()
    assert read(tmp_path, f"image,label\n{cell},cat\n").source(0) == image


def test_an_id_that_fits_two_files_is_refused(tmp_path):
    for name in ("day/1.jpg", "night/1.jpg"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with pytest.raises(DemurError, match=r"'1' could be .*day.* or .*night"):
        read(tmp_path, "id,label\n1,cat\n")


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Labels")
    for row in (
        ["Inspection"],
        [],
        ["File", "Label"],
        ["a.png", 1],
        ["b.png", 2.0],
        ["c.png", "1"],
    ):
        sheet.append(row)
    book.save(path := tmp_path / "list.xlsx")
    assert labels_of(open_labelled(path, "train")) == ["1", "2", "1"]
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(DemurError, match="both list images"):
        open_labelled(path, "train")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "jsonl"])
def test_a_damaged_table_is_named(tmp_path, suffix):
    with pytest.raises(DemurError, match=f"list.{suffix}"):
        read(tmp_path, "<html>", name=f"list.{suffix}")
