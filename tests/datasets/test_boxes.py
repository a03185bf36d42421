"""Boxes as labelling tools and detectors write them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CLASSES, encoded, photo, tinted

import demur
from demur import DemurError
from demur.datasets.resolve import DataOptions, resolve
from demur.datasets.store import decode_all
from demur.datasets.unlabelled import every_image
from demur.images import image_files
from demur.images.decode import Preprocess

NAMES = ["bolt", "no", "007"]  # YAML would make a truth value and a number of the last two
WIDTH, HEIGHT = 80, 40
PLACES = [(2, 4, 20, 16), (50, 10, 28, 30)]
# Each box is filled with one grey level, which says which box it is.
SET = {
    split: {
        f"{split[:2]}{index}": [
            (start + 10 * index + 5 * at, (index + at) % 3, box) for at, box in enumerate(PLACES)
        ]
        for index in range(3)
    }
    for split, start in (("train", 10), ("val", 100), ("test", 200))
}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_photos(folder, photos):
    """On their side, as a phone held upright stores them."""
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, boxes in photos.items():
        pixels = np.full((HEIGHT, WIDTH), 255, np.uint8)
        for level, _, (x, y, width, height) in boxes:
            pixels[y : y + height, x : x + width] = level
        put(folder / f"{name}.png", encoded(np.rot90(pixels), exif=exif))


def write_coco(file, photos, **changed):
    images = [
        {"id": key, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT} | changed
        for key, name in enumerate(photos)
    ]
    boxes = [
        {"image_id": key, "category_id": label + 1, "bbox": box, "iscrowd": 0}
        for key, own in enumerate(photos.values())
        for _, label, box in own
    ]
    crowd = {"image_id": 0, "category_id": 1, "bbox": [0, 0, 80, 40], "iscrowd": 1}
    classes = [{"id": key, "name": name} for key, name in enumerate(["parts", *NAMES])]
    content = {"images": images, "categories": classes, "annotations": [*boxes[::-1], crowd]}
    return put(file, json.dumps(content))


def write_voc(folder, photos):
    for name, boxes in photos.items():
        objects = "".join(
            f"<object><name>{NAMES[label]}</name><bndbox><xmin>{x}</xmin><xmax>{x + w}</xmax>"
            f"<ymin>{y}.0</ymin><ymax>{y + h}</ymax></bndbox></object>"
            for _, label, (x, y, w, h) in boxes
        )
        head = "<filename>renamed.jpg</filename><size><width>0</width><height>0</height></size>"
        put(folder / f"{name}.xml", f"<annotation>{head}{objects}</annotation>")


def shares(x, y, w, h):
    return (x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT


def outline(x, y, w, h):
    corners = (x, y + 2), (x + w, y), (x + w - 2, y + h), (x + 2, y + h)
    return [value for across, down in corners for value in (across / WIDTH, down / HEIGHT)]


def write_yolo(folder, photos, numbers=shares):
    for name, boxes in photos.items():
        lines = (" ".join(map(str, (label, *numbers(*box)))) for _, label, box in boxes)
        put(folder / f"{name}.txt", "\r\n".join(lines))
    put(folder / "background.txt", "")


def roboflow_coco(root, split, photos):
    write_photos(folder := root / split.replace("val", "valid"), photos)
    write_coco(folder / "_annotations.coco.json", photos)


def coco_itself(root, split, photos):
    write_photos(root / f"{split}2017", photos)
    for kind in ("instances", "person_keypoints"):
        write_coco(root / f"annotations/{kind}_{split}2017.json", photos)


def cvat_coco(root, split, photos):
    write_photos(root / "images" / split.title(), photos)
    write_coco(root / f"annotations/instances_{split.title()}.json", photos)


def roboflow_voc(root, split, photos):
    write_photos(root / split, photos)
    write_voc(root / split, photos)


def voc_itself(root, split, photos):
    write_photos(root / "VOC2012/JPEGImages", photos)
    write_photos(root / "VOC2012/SegmentationClass", photos)
    write_voc(root / "VOC2012/Annotations", photos)
    put(root / f"VOC2012/ImageSets/Main/{split}.txt", "\n".join(photos))
    put(root / f"VOC2012/ImageSets/Main/bolt_{split}.txt", " -1\n".join(photos))


def ultralytics(root, split, photos, numbers=shares):
    write_photos(root / "images" / split, photos | {"background": [], "bare": []})
    write_yolo(root / "labels" / split, photos, numbers)
    names = "".join(f"  {index}: {name}\n" for index, name in enumerate(NAMES))
    put(root / "parts.yaml", f"path: ../parts\ntrain: images/train\ntest:\nnames:\n{names}")


def ultralytics_outlines(root, split, photos):
    ultralytics(root, split, photos, outline)


def roboflow_yolo(root, split, photos):
    write_photos(root / split / "images", photos)
    write_yolo(root / split / "labels", photos)
    put(root / "data.yaml", f"train: ../train/images\nnc: 3\nnames: {NAMES}\n")
    put(root / "README.roboflow.txt", "9 images, in YOLOv8 format.")


def cvat_yolo(root, split, photos):
    write_photos(root / f"obj_{split}_data", photos)
    write_yolo(root / f"obj_{split}_data", photos)
    put(root / "obj.names", "\n".join(NAMES))
    put(root / f"{split}.txt", "\n".join(f"data/obj_{split}_data/{name}.png" for name in photos))


def roboflow_table(root, split, photos):
    write_photos(root / split, photos)
    rows = [
        f"{name}.png,{WIDTH},{HEIGHT},{NAMES[label]},{x},{y},{x + w},{y + h}"
        for name, boxes in photos.items()
        for _, label, (x, y, w, h) in boxes
    ]
    header = "filename,width,height,class,xmin,ymin,xmax,ymax"
    put(root / split / "_annotations.csv", "\n".join([header, *rows]))


def levels_in(dataset):
    images = decode_all(dataset, Preprocess(8, 8))
    pixels = images.take(slice(None))
    assert not images.skipped and (np.ptp(pixels, axis=(1, 2, 3)) == 0).all()
    return pixels[:, 0, 0, 0].tolist()


def found(dataset):
    labels = [dataset.classes[label].lstrip("0") for label in dataset.labels]
    return sorted(zip(levels_in(dataset), labels, strict=True))


def expected(photos):
    boxes = (box for own in photos.values() for box in own)
    return sorted((level, NAMES[label].lstrip("0")) for level, label, _ in boxes)


def trained(data, **options):
    return resolve(data, DataOptions(**options)).labelled("train")


@pytest.mark.parametrize(
    "write",
    [
        *(roboflow_coco, coco_itself, cvat_coco, roboflow_voc, voc_itself, roboflow_table),
        *(ultralytics, ultralytics_outlines, roboflow_yolo, cvat_yolo),
    ],
)
def test_each_box_is_an_image_in_its_split_and_its_photos_group(tmp_path, write):
    for split, photos in SET.items():
        write(tmp_path / "parts", split, photos)
    packed = shutil.make_archive(tmp_path / "download", "zip", tmp_path, "parts")
    for data in (tmp_path / "parts", packed):
        for split, photos in SET.items():
            dataset = resolve(data).labelled(split)
            assert found(dataset) == expected(photos)
            pairs = set(zip(np.array(levels_in(dataset)) // 10, dataset.groups, strict=True))
            assert len(pairs) == len(set(dataset.groups)) == 3
        assert len(set(levels_in(every_image(data)))) == 18


@pytest.mark.parametrize(
    ("write", "part"),
    [
        (roboflow_coco, "test/_annotations.coco.json"),
        (roboflow_coco, "test"),
        (coco_itself, "annotations/instances_test2017.json"),
        (roboflow_yolo, "test"),
        (roboflow_table, "test"),
    ],
)
def test_one_split_or_its_file_is_data(tmp_path, write, part):
    for split, photos in SET.items():
        write(tmp_path, split, photos)
    assert found(trained(tmp_path / part)) == expected(SET["test"])


def test_yolos_yaml_is_data_and_two_that_disagree_stop_the_run(tmp_path):
    ultralytics(tmp_path, "train", SET["train"])
    put(tmp_path / "old.yaml", "names: [a, b, c]")
    with pytest.raises(DemurError, match="name different classes"):
        trained(tmp_path)
    assert found(trained(tmp_path / "parts.yaml")) == expected(SET["train"])


@pytest.mark.parametrize("entry", ["images", "../train/images"])
def test_a_yamls_folder_does_not_take_in_the_test_folder_inside_it(tmp_path, entry):
    for split, photos in SET.items():
        ultralytics(tmp_path, split, photos)
    put(tmp_path / "parts.yaml", f"train: {entry}\nval: images/val\nnames: {NAMES}")
    assert found(trained(tmp_path)) == expected(SET["train"])


def test_boxes_may_lie_in_a_folder_of_their_own_among_the_annotations(tmp_path):
    write_photos(tmp_path / "images", SET["train"])
    write_voc(tmp_path / "annotations/xmls", SET["train"])
    assert found(trained(tmp_path)) == expected(SET["train"])


def table(folder, header, numbers):
    write_photos(folder, SET["train"])
    rows = [
        (f"{name}.png", NAMES[label], *numbers(*box))
        for name, boxes in SET["train"].items()
        for _, label, box in boxes
    ]
    return pd.DataFrame(rows, columns=["path", "label", *header.split()])


@pytest.mark.parametrize(
    ("header", "numbers"),
    [
        ("x1 y1 x2 y2", lambda x, y, w, h: (x, y, x + w, y + h)),
        ("XMin XMax YMin YMax", lambda x, y, w, h: (x / 80, (x + w) / 80, y / 40, (y + h) / 40)),
        ("x y w h", lambda *box: box),
        ("bbox_x bbox_y bbox_width bbox_height", lambda *box: box),
        ("x_center y_center width height", shares),
        ("bbox", lambda x, y, w, h: ([x, y, x + w, y + h],)),
        ("bbox", lambda *box: (list(box),)),
    ],
)
def test_a_tables_boxes_are_read_by_their_names_and_by_what_fits(tmp_path, header, numbers):
    rows = table(tmp_path, header, numbers)
    rows.to_csv(tmp_path / "list.csv", index=False)
    rows["path"] = [str(tmp_path / name) for name in rows["path"]]
    for data in (tmp_path / "list.csv", tmp_path, rows):
        assert found(trained(data)) == expected(SET["train"])


def test_four_numbers_with_two_readings_need_the_option(tmp_path):
    write_photos(tmp_path, SET["train"])
    file = put(tmp_path / "a.csv", 'path,label,bbox\ntr0.png,a,"[2,4,20,16]"\ntr1.png,b,2 4 20 16')
    with pytest.raises(DemurError, match=r"more than one way.*box_format"):
        trained(file)
    assert trained(file, box_format="xywh").source(0).box == (2, 4, 20, 16)
    assert trained(file, box_format="xyxy").source(0).box == (2, 4, 18, 12)
    assert trained(file, box_format="none").source(0) == tmp_path / "tr0.png"


def test_decimal_commas_are_read_unless_they_may_mark_thousands(tmp_path):
    def read(first, second):
        rows = f"path;label;xmin;ymin;xmax;ymax\ntr0.png;a;{first}\ntr1.png;b;{second}"
        return trained(put(tmp_path / "a.csv", rows))

    write_photos(tmp_path, SET["train"])
    found = read("2,25;4;19,75;16", "1,125;4;20;16")
    assert [found.source(row).box for row in (0, 1)] == [(2, 4, 18, 12), (1, 4, 19, 12)]
    with pytest.raises(DemurError, match="1,125 may mark decimals or thousands"):
        read("2;4;20;16", "1,125;4;20;16")
    with pytest.raises(DemurError, match="line 3: a box is four numbers"):
        read("2,25;4;20;16", "1.125;4;20;16")


def test_boxes_among_class_folders_need_the_option(tmp_path):
    write_photos(tmp_path / "cats", SET["train"])
    write_photos(tmp_path / "dogs", SET["val"])
    write_coco(tmp_path / "a.json", SET["train"] | SET["val"])
    with pytest.raises(DemurError, match=r'layout="coco".*box_format="none"'):
        trained(tmp_path)
    assert len(trained(tmp_path, layout="coco")) == 12
    assert trained(tmp_path, box_format="none").classes == ("cats", "dogs")


@given(st.integers(-30, 60), st.integers(-30, 40), st.integers(0, 60), st.integers(0, 50))
def test_a_box_is_cut_at_the_images_edge(x, y, width, height):
    pixels = np.asarray(photo())
    inside = pixels[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
    boxes = demur.crops(pixels, [(x, y, width, height), (0, 0, 9, 9)], "xywh")
    images = decode_all(boxes, prepare := Preprocess(8, 8))
    if inside.size:
        assert np.array_equal(images.take(slice(1))[0], prepare(inside))
    else:
        assert ["covers none" in reason for _, reason in images.skipped] == [True]


def test_boxes_drawn_on_a_photo_of_another_shape_are_not_cut(tmp_path, model):
    write_photos(tmp_path, SET["train"])
    rows = model.predict(write_coco(tmp_path / "a.json", SET["train"], width=40, height=80))
    assert len(rows) == 6 and all("drawn on one of 40 x 80" in row.error for row in rows)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("0 0.5 0.5 0.2", "four numbers"),
        ("0 40 20 10 10", "not shares"),
        ("3 0.5 0.5 0.2 0.2", "class 3 has no name"),
        ("bolt 0.5 0.5 0.2 0.2", "not valid YOLO"),
    ],
)
def test_a_faulty_line_is_named(tmp_path, line, fault):
    ultralytics(tmp_path, "train", SET["train"])
    put(tmp_path / "labels/train/tr1.txt", f"0 0.5 0.5 0.2 0.2\n{line}")
    with pytest.raises(DemurError, match=rf"tr1.txt, line 2.*{fault}"):
        trained(tmp_path)


def test_a_file_that_is_cut_off_or_lacks_its_photos_is_named(tmp_path):
    file = write_coco(tmp_path / "a.json", SET["train"])
    with pytest.raises(DemurError, match=r"photos of the boxes.*missing"):
        trained(file)
    with pytest.raises(DemurError, match=r"a\.json is not valid COCO"):
        trained(put(file, file.read_text()[:-20]))


def test_predict_gives_a_row_for_each_box_and_decodes_each_photo_once(
    tmp_path, model_file, run, monkeypatch
):
    roboflow_coco(tmp_path, "test", SET["test"])
    opened, original = [], image_files.opened
    monkeypatch.setattr(
        image_files, "opened", lambda file, *rest: opened.append(file) or original(file, *rest)
    )
    code, out, _ = run("predict", model_file, tmp_path, "--format", "jsonl")
    rows = list(map(json.loads, out.splitlines()))
    assert code == 0 and len(opened) == 3 and list(rows[0])[-2:] == ["error", "box"]
    assert sorted(tuple(row["box"]) for row in rows) == sorted(PLACES * 3)
    (alone,) = demur.load(model_file).predict(np.full((30, 28), 225, np.uint8))
    assert rows[0]["path"].endswith("te2.png")
    assert rows[0]["score"] == pytest.approx(alone.score, abs=0.01)

    # Its own CSV names the same boxes again.
    saved = put(tmp_path / "rows.csv", run("predict", model_file, tmp_path, "--format", "csv")[1])
    assert levels_in(every_image(saved)) == [225, 220, 215, 210, 205, 200]
    assert len(every_image(tmp_path / "test", DataOptions(box_format="none"))) == 3


def test_a_table_of_boxes_trains_a_model_of_the_crops(tmp_path, weights):
    images, labels = tinted(30)
    rows = ["path,label,xmin,ymin,xmax,ymax"]
    for index in range(30):  # each photo shows all classes, so only its boxes tell them apart
        own = np.random.default_rng(index).permutation([index, 30 + index, 60 + index])
        put(tmp_path / f"{index}.png", encoded(np.hstack(images[own])))
        for at, row in enumerate(own):
            rows.append(f"{index}.png,{CLASSES[labels[row]]},{16 * at},0,{16 * at + 16},16")
    model = demur.train(put(tmp_path / "a.csv", "\n".join(rows)), backbone=weights, quiet=True)
    new, truth = tinted(5, seed=9)
    assert [row.best_guess for row in model.predict(new)] == [CLASSES[label] for label in truth]
    with pytest.raises(DemurError, match="has boxes, which say where"):
        demur.train(tmp_path / "a.csv", backbone=weights, region=(0, 0, 8, 8))


def boxes_in(data):
    return [tuple(crop.box) for crop in every_image(data).items]


def test_outlines_and_rotated_boxes_give_the_box_around_them(tmp_path, caplog):
    put(tmp_path / "cvat/a.png", encoded(photo(100, 80)))
    shapes = '<box xtl="20" ytl="35" xbr="80" ybr="45" rotation="90"/><mask rle="1"/><tag/>'
    shapes += '<polygon points="60,8;90,8;75,32"/>'
    put(
        tmp_path / "cvat/all.xml",
        f'<annotations><image name="a.png">{shapes}</image></annotations>',
    )
    assert boxes_in(tmp_path / "cvat") == [(45, 10, 10, 60), (60, 8, 30, 24)]
    assert "Left out 1 shape" in caplog.text
    put(tmp_path / "yolo/a.png", encoded(photo(100, 80)))
    put(tmp_path / "yolo/a.txt", "0 0.6 0.1 0.9 0.1 0.75 0.4\n0 0.5 0.5 0.2 0.5 0.9 7")
    assert boxes_in(tmp_path / "yolo") == [(60, 8, 30, 24), (40, 20, 20, 40)]
    with pytest.raises(DemurError, match="outlines"):
        boxes_in(put(tmp_path / "t.csv", "path,x1,y1,x2,y2,x3,y3\nyolo/a.png,1,1,9,2,5,9"))


@pytest.mark.parametrize(
    ("stated", "size"), [("200.0,160", (200, 160)), ("20,16", None), ("5,5", None), (",", None)]
)
def test_a_tables_width_and_height_are_the_photos_unless_they_cannot_be(stated, size, tmp_path):
    put(tmp_path / "a.png", encoded(photo(100, 80)))
    rows = f"filename,width,height,xmin,ymin,xmax,ymax\na.png,{stated},0,0,20,16"
    assert every_image(put(tmp_path / "t.csv", rows)).items[0].photo_size == size


def test_crowds_and_photos_without_a_box_are_counted(tmp_path, caplog):
    write_photos(tmp_path, SET["train"] | SET["test"])
    write_coco(tmp_path / "boxes.json", SET["train"])
    assert len(every_image(tmp_path)) == 6
    assert "1 annotation" in caplog.text and "3 images without a box" in caplog.text
