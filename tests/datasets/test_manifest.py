"""Tables of images, and the labels in them."""

import csv
import io
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_video

from demur import DemurError
from demur.datasets.dataset import Dataset
from demur.datasets.resolve import DataOptions, resolve
from demur.datasets.unlabelled import every_image


def labels_of(dataset):
    return [dataset.classes[label] for label in dataset.labels]


def read(folder, content, split="train", name="list.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve(folder / name, DataOptions(**options)).labelled(split)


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
    [("cp1251", ["да", "нет"]), ("cp932", ["キズ", "正常"]), ("cp1250", ["kočka", "kůň"])],
)
def test_text_that_is_not_unicode_is_read_only_in_a_named_encoding(tmp_path, encoding, names):
    content = listing(names).encode(encoding)
    with pytest.raises(DemurError, match=r"is not utf-8 text.*encoding"):
        read(tmp_path, content)
    assert labels_of(read(tmp_path, content, encoding=encoding)) == names
    for marked in ("utf-8-sig", "utf-16"):
        assert labels_of(read(tmp_path, listing(names).encode(marked), encoding=encoding)) == names


@pytest.mark.parametrize("option", [{"encoding": "rot13"}, {"layout": "tabel"}])
def test_an_unknown_name_in_an_option_is_refused(option):
    with pytest.raises(DemurError, match="Unknown"):
        DataOptions(**option)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["1", "1.0", "01", "10", "1.5"], ["1", "1", "1", "10", "1.5"]),
        (["Cat", "cat ", "cat", "cat", "dog"], ["cat"] * 4 + ["dog"]),
        (["big cat", "big  cat", "big\xa0cat", "big cat\0"], ["big cat"] * 4),
        (["OK", "ok", "OK", "NG"], ["OK", "OK", "OK", "NG"]),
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
        ("file,cat,dog\na.png,1,0\nb.png,1,1\n", "line 3: .* several labels, 'cat', 'dog'"),
        ("path,label\na.png,cat\nb.png,cat\na.png,dog\n", "line 4: .* several labels"),
        (listing(["cat", '"{""choices"": [""cat"", ""dog""]}"']), "line 3: .* several labels"),
        (listing(["cat", "\"['cat', 'dog']\""]), "line 3: .* several labels"),
        (listing(['"[{""x"": 1, ""rectanglelabels"": [""cat""]}]"']), "line 2: .* JSON"),
        ("path,label,split\na,x,0\nb,y,1\n", "line 2: the split '0'.*split_column"),
        ("path,label,split\na.png,x,train\nb.png,y,tset\n", "line 3: the split 'tset'"),
    ],
)
def test_an_ambiguous_row_is_named(tmp_path, content, cause):
    with pytest.raises(DemurError, match=cause):
        read(tmp_path, content)


def test_a_split_column(tmp_path):
    content = "path,label,Split\na,x,Train\nb,y,validation\nc,,TEST\nd,,\n"
    assert labels_of(read(tmp_path, content)) == ["x"]
    assert labels_of(resolve(tmp_path / "list.csv").labelled("val")) == ["y"]
    assert len(every_image(tmp_path / "list.csv")) == 4
    assert len(read(tmp_path, content, split_column="")) == 2
    assert len(read(tmp_path, "path,label,dataset\na,x,web\nb,y,shop\n")) == 2
    assert len(read(tmp_path, "path,label,use\na,x,train\nb,y,test\n", split_column="use")) == 1


@pytest.mark.parametrize(
    ("name", "trained"), [("isTest", "y"), ("is_training_image", "x"), ("is_blurred", "xy")]
)
def test_a_flag_may_be_the_split(tmp_path, name, trained):
    assert labels_of(read(tmp_path, f"path,label,{name}\na,x,True\nb,y,0\n")) == list(trained)


def test_is_valid_has_two_meanings(tmp_path):
    content = "path,label,is_valid\na,x,True\nb,y,False\n"
    with pytest.raises(DemurError, match="split_column"):
        read(tmp_path, content)
    assert labels_of(read(tmp_path, content, "val", split_column="is_valid")) == ["x"]
    assert labels_of(read(tmp_path, content, split_column="")) == ["x", "y"]


def test_rows_without_a_label_are_left_out_and_counted(tmp_path, capsys):
    content = listing(["cat", "", "NA", "#N/A", "Unlabeled", "[]", "dog"])
    dataset = read(tmp_path, content)
    assert [path.name for path in dataset.items] == ["0.png", "6.png"]
    assert dataset.classes == ("cat", "dog")
    assert "Left out 5 rows" in capsys.readouterr().err
    assert labels_of(read(tmp_path, listing(["EU", "NA", ""]), unlabelled="")) == ["EU", "NA"]
    assert labels_of(read(tmp_path, "file,cat,Unlabeled\na,1,0\nb,0,1\nc,0,0\n")) == ["cat"]


@pytest.mark.parametrize("odd", ["-1", "None", "?"])
def test_a_label_that_may_mean_none_needs_the_users_word(tmp_path, odd):
    content = listing([odd, 0, 1, "NA"])
    with pytest.raises(DemurError, match="could be a class") as caught:
        read(tmp_path, content)
    without, with_it = str(caught.value).split('"')[1::2]
    assert labels_of(read(tmp_path, content, unlabelled=without)) == ["0", "1"]
    assert labels_of(read(tmp_path, content, unlabelled=with_it)) == [odd, "0", "1"]


def test_minus_one_and_one_are_two_classes(tmp_path):
    assert labels_of(read(tmp_path, listing([-1, 1]))) == ["-1", "1"]


def test_one_label_in_json_is_that_label(tmp_path):
    cells = ['"{""choices"": [""cat""]}"', "['dog']", "[worn]"]
    assert labels_of(read(tmp_path, listing(cells))) == ["cat", "dog", "[worn]"]


def test_a_lone_other_column_is_the_label(tmp_path, capsys):
    assert labels_of(read(tmp_path, "id,has_cactus\na,1\nb,0\nc,1\nd,1\n")) == list("1011")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("4 rows, labelled by 'has_cactus'.")


def test_of_two_label_columns_the_user_chooses_unless_they_say_the_same(tmp_path):
    content = "image,target,species\na,0,oak\nb,1,fir\nc,{},elm\n"
    assert labels_of(read(tmp_path, content.format(2))) == ["oak", "fir", "elm"]
    with pytest.raises(DemurError, match="'species', 'target' could be the label"):
        read(tmp_path, content.format(0))
    assert len(every_image(tmp_path / "list.csv")) == 3
    assert labels_of(read(tmp_path, content.format(0), label_column="target")) == list("010")


def test_columns_of_any_name_can_be_chosen(tmp_path):
    content = "Prüfung\nBild;Größe;Tag;label\na;groß;Mo;x\nb;klein;Di;x\n"
    chosen = {"path_column": "Bild", "label_column": "größe", "group_column": "Tag"}
    dataset = read(tmp_path, content, **chosen)
    assert (labels_of(dataset), list(dataset.groups)) == (["groß", "klein"], ["Mo", "Di"])
    with pytest.raises(DemurError, match="no column 'Woche'"):
        read(tmp_path, content, **chosen | {"group_column": "Woche"})


def test_an_images_size_is_no_box(tmp_path):
    dataset = read(tmp_path, "path,label,width,height\na,cat,5,5\n")
    assert dataset.source(0) == tmp_path / "a"


def test_a_long_cell_is_read_and_the_hosts_limit_stays(tmp_path):
    before = csv.field_size_limit()
    assert len(read(tmp_path, f"path,label,outline\na,cat,{'7' * 2 * before}\nb,dog,\n")) == 2
    assert csv.field_size_limit() == before


def test_a_cell_in_a_sheets_last_column_widens_no_other_row(tmp_path):
    book = openpyxl.Workbook()
    for row in [["path", "label"]] + [[f"{index}.png", "cat"] for index in range(300)]:
        book.active.append(row)
    book.active["XFD1"], book.active["XFD7"] = "note", "x"
    book.save(tmp_path / "list.xlsx")
    tracemalloc.start()
    try:
        assert len(resolve(tmp_path / "list.xlsx").labelled("train")) == 300
        assert tracemalloc.get_traced_memory()[1] < 10e6  # 16,384 cells a row would be 39 MB
    finally:
        tracemalloc.stop()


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
    assert labels_of(resolve(path).labelled("train")) == ["1", "2", "1"]
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(DemurError, match="both list images"):
        resolve(path).labelled("train")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "jsonl"])
def test_a_damaged_table_is_named(tmp_path, suffix):
    with pytest.raises(DemurError, match=f"list.{suffix}"):
        read(tmp_path, "<html>", name=f"list.{suffix}")


def test_files_names_come_before_a_column_that_counts_the_rows(tmp_path):
    for name in ("0001.png", "0002.png"):
        (tmp_path / name).touch()
    rows = "id,name,label\n1,0002.png,a\n2,0001.png,b\n"
    assert Path(read(tmp_path, rows).file(0)).name == "0002.png"
    assert Path(read(tmp_path, rows, path_column="id").file(0)).name == "0001.png"
    assert Path(read(tmp_path, rows.replace(",000", ",DSC_")).file(0)).name == "0001.png"


def test_groups_of_merged_cells_are_refused(tmp_path):
    def rows(groups):
        return "path,label,group\n" + "".join(f"{n}.png,a,{one}\n" for n, one in enumerate(groups))

    with pytest.raises(DemurError, match="merged cells"):
        read(tmp_path, rows(["p1", "", "p2", ""]))
    for groups in (["p1", "p1", "p2", "", "", ""], ["p1", "p2", "p3", ""]):
        assert read(tmp_path, rows(groups)).groups.tolist() == groups


def test_predictions_are_read_without_their_guard_for_spreadsheets(tmp_path):
    own = read(tmp_path, "path,label,p_value\n'-1.png,'+ve,1\n2.png,'tis,1\n")
    assert labels_of(own) == ["+ve", "'tis"] and Path(own.file(0)).name == "-1.png"
    assert labels_of(read(tmp_path, listing(["'+ve"]))) == ["'+ve"]


def test_a_part_of_a_video_is_labelled_by_frames_or_refused(tmp_path):
    write_video(tmp_path / "a.mp4", np.zeros((6, 16, 16, 3), np.uint8))
    assert len(read(tmp_path, "path,frame_idx,label\na.mp4,1,x\na.mp4,4,x\n")) == 2
    for rows in ("path,at,label\na.mp4,1,x\na.mp4,4,x", "path,start_frame,label\na.mp4,2,x"):
        with pytest.raises(DemurError, match="seems to label a part"):
            read(tmp_path, rows)
