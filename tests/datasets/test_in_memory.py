"""Data as Python code holds it."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import CLASSES, encoded, tinted, write_classes
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms

from demur import DemurError
from demur.datasets.resolve import DataOptions, resolve
from demur.datasets.unlabelled import prediction_inputs
from demur.images.decode import Preprocess

IMAGES, LABELS = tinted(2)
TENSORS = TensorDataset(torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255, torch.tensor(LABELS))


def pixels_of(*sets):
    return np.stack([Preprocess(16, 16)(one.source(i)) for one in sets for i in range(len(one))])


def labels_of(dataset):
    return [dataset.classes[label] for label in dataset.labels]


LABEL_SHAPES = {
    "scalar tensors": list(torch.tensor(LABELS)),
    "tensors of one": list(torch.tensor(LABELS)[:, None]),
    "a column": LABELS[:, None],
    "batches": list(torch.tensor(LABELS).split(4)),
    "one-hot rows": list(np.eye(3)[LABELS]),
    "a one-hot matrix": torch.eye(3)[LABELS],
    "NumPy floats": list(LABELS.astype(np.float32)),
    "a categorical": pd.Series(LABELS, index=range(9, 3, -1), dtype="category"),
    "dummies": pd.get_dummies(LABELS),
    "a generator": map(int, LABELS),
}


@pytest.mark.parametrize("labels", LABEL_SHAPES.values(), ids=LABEL_SHAPES)
def test_labels_in_any_shape(labels):
    assert labels_of(resolve((IMAGES, labels)).labelled("train")) == list("001122")


@pytest.mark.parametrize(
    "labels",
    [np.full((6, 3), 1 / 3), np.ones((6, 2)), pd.array(["a"] * 5 + [None]), [0.5] * 6, [{}] * 6],
)
def test_other_labels_are_refused(labels):
    with pytest.raises(DemurError, match="each label must be"):
        resolve((IMAGES, labels)).labelled("train")


HOLDERS = {
    "a TensorDataset": TENSORS,
    "a DataLoader": DataLoader(TENSORS, 4),
    "pairs": [(Image.fromarray(image), label) for image, label in zip(IMAGES, LABELS, strict=True)],
    "dicts": [{"image": image, "label": n} for image, n in zip(IMAGES, LABELS, strict=True)],
    "a frame of bytes": pd.DataFrame({"img": map(encoded, IMAGES), "label": LABELS}),
    "a dict of columns": {"image": IMAGES, "label": LABELS},
}


@pytest.mark.parametrize("data", HOLDERS.values(), ids=HOLDERS)
def test_whatever_holds_images_and_labels(data):
    dataset = resolve(data).labelled("train")
    assert np.array_equal(pixels_of(dataset), IMAGES)
    assert labels_of(dataset) == list("001122")
    assert np.array_equal(pixels_of(*prediction_inputs(data)), IMAGES)


def test_a_dataframe_of_paths(tmp_path):
    paths = sorted(write_classes(tmp_path, 2).glob("*/*"))
    frame = pd.DataFrame({"label": [path.parent.name for path in paths], "file_path": paths})
    frame = frame.assign(split=["train", "val"] * 3).iloc[::-1]
    assert np.array_equal(pixels_of(*prediction_inputs(frame)), IMAGES[::-1])
    assert np.array_equal(
        pixels_of(*prediction_inputs(frame["file_path"].to_numpy())), IMAGES[::-1]
    )
    assert np.array_equal(pixels_of(resolve(frame).labelled("val")), IMAGES[::-2])
    assert labels_of(resolve(frame).labelled("train")) == list(CLASSES[::-1])
    with pytest.raises(DemurError, match="no header row with a 'path' column"):
        list(prediction_inputs(frame[["label"]]))


def test_an_image_folder_gives_its_files_and_names_without_its_transform(tmp_path):
    normalising = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    folder = datasets.ImageFolder(write_classes(tmp_path, 2), normalising)
    dataset = resolve(Subset(Subset(folder, [5, 0, 2]), [0, 2])).labelled("train")
    assert [dataset.path(0), dataset.path(1)] == [
        f"{tmp_path}/red/1.png",
        f"{tmp_path}/green/0.png",
    ]
    assert labels_of(dataset) == ["red", "green"]
    assert folder.transform is normalising


def test_a_stream_that_has_lost_its_features_is_read_row_by_row():
    class Mapped:
        """As a streamed Hugging Face set is after `.map()`."""

        features = column_names = cast_column = None

        def with_format(self, kind):
            return self

        def __iter__(self):
            return iter(HOLDERS["dicts"])

    dataset = resolve(Mapped()).labelled("train")
    assert np.array_equal(pixels_of(dataset), IMAGES)
    assert labels_of(dataset) == list("001122")


def test_the_column_options_name_the_keys_of_items():
    items = [
        {"x": image, "y": label, "label": 0} for image, label in zip(IMAGES, LABELS, strict=True)
    ]
    dataset = resolve(items, DataOptions(path_column="x", label_column="y")).labelled("train")
    assert labels_of(dataset) == list("001122")


def test_a_dict_of_splits():
    data = {"train": (IMAGES, LABELS), "validation": (IMAGES[:2], LABELS[:2])}
    assert (len(resolve(data).labelled("train")), len(resolve(data).labelled("val"))) == (6, 2)


def test_a_list_of_lists_of_paths_is_not_taken_for_pairs():
    with pytest.raises(DemurError, match="is a list"):
        list(prediction_inputs([["a.png", "b.png"]]))
