import io
import shutil
import unicodedata
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from support import encoded, photo, tinted, write_classes, write_images

from demur import DemurError
from demur.base.errors import UnavailableError
from demur.datasets.resolve import DataOptions, resolve
from demur.datasets.unlabelled import every_image
from demur.images.arrays import as_image
from demur.images.decode import decode
from demur.images.depth import Levels


def rows(dataset):
    return [(dataset.path(i), dataset.classes[dataset.labels[i]]) for i in range(len(dataset))]


def test_clutter_is_ignored_and_odd_images_are_found(tmp_path):
    write_classes(tmp_path, 1, ("a", "b"))
    clutter = [
        ".DS_Store",
        "a/Thumbs.db",
        "a/._0.png",
        "__MACOSX/a/0.png",
        ".git/0.png",
        "a/.x/0.png",
    ]
    for name in [*clutter, "a/deep/er/UPPER.PNG", "b/no_extension", "b/wrong.dat"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encoded(photo()))
    (tmp_path / "a/notes.txt").write_text("BMW photos")
    found = [
        (path.removeprefix(f"{tmp_path}/"), label)
        for path, label in rows(resolve(tmp_path).labelled("train"))
    ]
    assert found == [
        ("a/0.png", "a"),
        ("a/deep/er/UPPER.PNG", "a"),
        ("b/0.png", "b"),
        ("b/no_extension", "b"),
        ("b/wrong.dat", "b"),
    ]


def test_links_work_and_loops_end(tmp_path):
    data = write_classes(tmp_path / "data", 2, ("a", "b"))
    (data / "c").symlink_to(write_images(tmp_path / "elsewhere", tinted(1)[0]))
    (data / "a/loop").symlink_to(data)
    (data / "a/self").symlink_to(data / "a")
    (data / "b/other").symlink_to(data / "a")
    (data / "up").symlink_to(tmp_path)
    assert [label for _, label in rows(resolve(data).labelled("train"))] == list("aabbccc")


def test_macos_and_windows_spellings_are_one_class(tmp_path):
    write_classes(tmp_path, 2, ("café", unicodedata.normalize("NFD", "café"), "写真"))
    dataset = resolve(tmp_path).labelled("train")
    assert dataset.classes == ("café", "写真")
    assert np.bincount(dataset.labels).tolist() == [4, 2]


def test_an_empty_class_is_named(tmp_path, capsys):
    (write_classes(tmp_path, 1) / "void").mkdir()
    assert "void" not in resolve(tmp_path).labelled("train").classes
    assert "'void'" in capsys.readouterr().err


def test_splits_of_a_folder(tmp_path):
    for split, count in (("train", 3), ("Valid", 2), ("test", 1)):
        write_classes(tmp_path / split, count)
    assert len(resolve(tmp_path).labelled("train")) == 9
    assert len(resolve(tmp_path).labelled("val")) == 6
    assert len(resolve(tmp_path).labelled("test")) == 3
    assert len(every_image(tmp_path)) == 18


CLEAN = "path,label\nimg/0.png,café\nimg/1.png,b\n"
SAVED_AS = {
    "semicolons": CLEAN.replace(",", ";").encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "header case": CLEAN.replace("path,label", " Path , LABEL ").encode(),
    "title": ("My file, image list\nImage\n\n" + CLEAN).encode(),
    "sep line": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "empty rows": CLEAN.replace("\n", "\n,\n\n").encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
    "decomposed": unicodedata.normalize("NFD", CLEAN).encode(),
    "other columns": 'id,label,path,\n1,"café",img/0.png,\n2,b,img/1.png,\n'.encode(),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, content):
    write_images(tmp_path / "img", tinted(1)[0])
    (tmp_path / "list.csv").write_bytes(content)
    expected = [(str(tmp_path / "img/0.png"), "café"), (str(tmp_path / "img/1.png"), "b")]
    assert rows(resolve(tmp_path / "list.csv").labelled("train")) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a.png,cat\n", "no header row"),
        ("path\na.png\n", "has no labels"),
        ("path,label\na.png,\n", "has no labels"),
        ("path,label\na,b.png,cat\n", "line 2: more cells"),
        ("path,class,category\na.png,x,y\nb.png,x,z\n", "'class', 'category' could be the label"),
        ('path,label\na.png,"cat\nb.png,dog\n', "quote"),
        ("path,label\n", "lists no images"),
    ],
)
def test_an_ambiguous_manifest_names_the_cause(tmp_path, content, cause):
    (tmp_path / "list.csv").write_text(content)
    with pytest.raises(DemurError, match=cause):
        resolve(tmp_path / "list.csv").labelled("train")


PIXELS = np.asarray(photo(6, 5))


@pytest.mark.parametrize(
    "given",
    [
        PIXELS.transpose(2, 0, 1),
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        torch.tensor(PIXELS).permute(2, 0, 1).div(255).requires_grad_(),
    ],
)
def test_unambiguous_arrays(given):
    assert np.array_equal(decode(as_image(given, "x"), Levels()), PIXELS)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (np.zeros((3, 8, 3)), "channels first or last"),
        (np.zeros((8, 8, 5)), "no channel axis"),
        (np.zeros(8), "shape"),
        (np.full((8, 8, 3), np.nan), "NaN"),
        (PIXELS / 127.5 - 1, "ambiguous"),
        (PIXELS / 100, "ambiguous"),
        (np.full((8, 8), "a"), "must be numbers"),
    ],
)
def test_other_arrays_are_refused_by_name(given, cause):
    with pytest.raises(DemurError, match=cause):
        as_image(given, "x")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_mapped(tmp_path, save):
    images, labels = tinted(2)
    save(tmp_path / "set.npz", labels=labels, images=images, classes=["z", "y", "x"])
    dataset = resolve(tmp_path / "set.npz").labelled("train")
    assert isinstance(dataset.items, np.memmap)
    assert np.array_equal(dataset.items, images)
    assert [label for _, label in rows(dataset)] == list("zzyyxx")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.zeros(3)}, "no `images`"),
        ({"images": tinted(1)[0]}, "no labels"),
        ({"images": tinted(1)[0], "labels": [0, 1]}, "3 images but 2 labels"),
        ({"images": tinted(1)[0], "labels": [0, 1, 2], "classes": ["a"]}, "only 1 classes"),
        ({"images": tinted(1)[0], "labels": np.array([0, 1, None])}, "pickled"),
        ({"images": tinted(1)[0], "labels": np.eye(3) / 2}, "one whole number"),
    ],
)
def test_a_wrong_npz_names_the_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(DemurError, match=cause):
        resolve(tmp_path / "set.npz").labelled("train")


def test_an_npz_that_claims_too_much_is_refused(tmp_path):
    header, claim = io.BytesIO(), {"descr": "|u1", "fortran_order": False}
    np.lib.format.write_array_header_1_0(header, {**claim, "shape": (10**9, 224, 224, 3)})
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        archive.writestr("images.npy", header.getvalue())
    with pytest.raises(DemurError, match="more than the file holds"):
        every_image(tmp_path / "set.npz")


def test_a_missing_benchmark_says_where_it_comes_from_and_goes(tmp_path):
    with pytest.raises(UnavailableError, match=f"caltech.edu.*{tmp_path}/CUB_200_2011"):
        resolve("cub200:train", DataOptions(str(tmp_path))).labelled("train")
    with pytest.raises(DemurError, match="Did you mean the benchmark 'cifar10"):
        resolve("cifar-10:test").labelled("test")


def test_published_layouts(tmp_path):
    cub = write_classes(tmp_path / "CUB_200_2011/images", 2, ("001.a", "002.b")).parent
    (cub / "images.txt").write_text("1 001.a/0.png\n2 001.a/1.png\n3 002.b/0.png\n")
    (cub / "train_test_split.txt").write_text("1 1\n2 0\n3 1\n")
    assert rows(resolve("cub200:test", DataOptions(str(tmp_path))).labelled("train")) == [
        (str(cub / "images/001.a/1.png"), "001.a")
    ]

    inner = tinted(1, 1, side=32)[0]
    write_images(tmp_path / "LSUN/test", np.pad(inner, ((0, 0), (2, 2), (2, 2), (0, 0))))
    assert np.array_equal(every_image("lsun-crop", DataOptions(str(tmp_path))).items, inner)
    write_images(tmp_path / "Imagenet/test", tinted(1, 1, side=36)[0])
    with pytest.raises(DemurError, match="flat border"):
        every_image("tin-crop", DataOptions(str(tmp_path)))

    shutil.copytree(cub / "images", tmp_path / "images_classic")
    (lists := tmp_path / "benchmark_imglist/cifar10").mkdir(parents=True)
    (lists / "test_tin.txt").write_text("002.b/1.png -1\n")
    listed = every_image("openood-cifar10-tin", DataOptions(str(tmp_path)))
    assert Image.open(listed.source(0)).size == (16, 16)


def test_a_set_through_torchvision(tmp_path):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    digits = tinted(1, side=28)[0][..., 0]
    for split in ("train", "t10k"):
        sizes = np.array([2051, 3, 28, 28], ">u4").tobytes()
        (raw / f"{split}-images-idx3-ubyte").write_bytes(sizes + digits.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(
            np.array([2049, 3], ">u4").tobytes() + b"\7\0\1"
        )
    dataset = resolve("mnist:test", DataOptions(str(tmp_path))).labelled("train")
    assert np.array_equal(dataset.items, digits)
    assert rows(dataset)[0] == ("mnist:test[0]", "7 - seven")


def test_noise_sets():
    uniform, gaussian = (every_image(f"{kind}-noise").items for kind in ("uniform", "gaussian"))
    assert uniform.std() == pytest.approx(256 / 12**0.5, rel=0.01)
    assert (gaussian == 0).mean() == pytest.approx(0.309, abs=0.005)  # P(N(0.5, 1) < 0)


def test_the_images_of_a_mapped_array_each_have_their_own_path(tmp_path):
    np.savez(tmp_path / "set.npz", images=np.zeros((2, 8, 8, 3), np.uint8))
    dataset = every_image(tmp_path / "set.npz")
    assert [dataset.path(row) for row in (0, 1)] == [f"{tmp_path}/set.npz[{row}]" for row in (0, 1)]
