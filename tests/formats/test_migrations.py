"""What earlier releases stored opens whole. The stored answers are the releases' own."""

import hashlib
import json
from pathlib import Path

import pytest
from support import CLASSES, encoded, scores_of, tinted
from torch import nn
from torch.nn.functional import normalize

import demur
from demur import DemurError
from demur.scores.registry import DETECTORS, SCORES

STORED = Path(__file__).parents[1] / "model/stored"
IMAGES = STORED / "images.npz"
FIELDS = {"labels": "label", "unsure": "unsure", "label_sets": "label_set"}
ANSWERS = {
    f"{path.stem[:2]}-{kind}": answers
    for path in STORED.glob("v*.json")
    for kind, answers in json.loads(path.read_text()).items()
}
FILES = sorted(
    path.name for path in STORED.iterdir() if path.stem in ANSWERS and path.suffix != ".json"
)


class NearestMean(demur.Detector):
    def fit(self, outputs, labels):
        raise AssertionError("its state is in the file")

    def forward(self, outputs):
        return 1 - (normalize(outputs.features) @ self.means.T).amax(dim=1)


@pytest.fixture(autouse=True)
def plugin():
    demur.register_score("nearest-mean", NearestMean)
    yield
    del SCORES["nearest-mean"], DETECTORS["nearest-mean"]


def load(path):
    if "wrapped" in path.name:
        layers = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 6), nn.ReLU(), nn.Linear(6, 3)
        return demur.load(path, network=nn.Sequential(*layers))
    return demur.load(path, precision="float32" if path.suffix == ".demur" else None)


def assert_answers(model, expected):
    rows = model.predict(IMAGES)
    assert scores_of(rows) == pytest.approx(expected["scores"], rel=1e-3, abs=5e-3)
    for key in FIELDS.keys() & expected.keys():
        assert [getattr(row, FIELDS[key]) for row in rows] == expected[key]
    if "p_values" in expected:
        assert [row.p_value for row in rows] == pytest.approx(expected["p_values"], abs=1e-4)
    if "hottest" in expected:
        hottest = [one.max() for one in model.heat_maps(IMAGES)]
        assert hottest == pytest.approx(expected["hottest"], rel=1e-2, abs=1e-2)


def test_no_stored_file_has_been_written_again():
    """A new file needs a line in SHA256SUMS. An existing line never changes."""
    lines = (STORED / "SHA256SUMS").read_text().splitlines()
    pinned = {name: digest for digest, name in map(str.split, lines)}
    files = [path for path in STORED.glob("[!.]*") if path.name != "SHA256SUMS"]
    assert {one.name: hashlib.sha256(one.read_bytes()).hexdigest() for one in files} == pinned


@pytest.mark.parametrize("name", FILES)
def test_a_stored_file_gives_its_answers_also_when_saved_again(name, tmp_path):
    model, expected = load(STORED / name), ANSWERS[Path(name).stem]
    assert_answers(model, expected)
    if name.endswith(".demur"):
        model.save(tmp_path / name)
        again = load(tmp_path / name)
        assert_answers(again, expected)
        assert again.info() == {**model.info(), "format_version": 3}


def test_a_shared_copy_of_an_old_file_shows_nothing_and_still_works(tmp_path):
    old, copy = STORED / "v2-backbones.demur", tmp_path / "copy.demur"
    secrets = b"ward-7", b"acme-weights", b"acme-rejects", b"\x89PNG"
    assert all(secret in old.read_bytes() for secret in secrets)
    assert load(old).info()["pictures"] == 30

    demur.share(old).save(copy)
    assert not any(secret in copy.read_bytes() for secret in secrets)
    assert_answers(load(copy), ANSWERS["v2-backbones"])
    assert demur.review(copy, IMAGES).images == 5
    assert demur.calibrate(copy, tinted(10, seed=3)[0]).info()["calibration_images"] == 30
    images, labels = tinted(10)  # its training images
    with pytest.raises(DemurError, match="trained on all"):
        demur.evaluate(copy, ([encoded(one[:, ::-1]) for one in images], labels, CLASSES))
