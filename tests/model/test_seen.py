"""No figure and no promise rests on images that a model has seen."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import TINY, chequered, encoded, overlapping, tiles

import demur
from demur import DemurError
from demur.datasets.dataset import Dataset
from demur.datasets.store import decode_all
from demur.images.decode import Preprocess
from demur.model.seen import SeenImages, Traces

CHANGES = {
    "as JPEG": lambda image: Image.open(io.BytesIO(encoded(image, "JPEG", quality=75))),
    "smaller": lambda image: image.resize((20, 20)),
    "larger": lambda image: image.resize((75, 75), Image.Resampling.NEAREST),
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
}


def scenes(start, count):
    """Smooth patterns, each its own, with a tint for each of three classes."""
    labels = np.arange(count) % 3
    coarse = np.random.default_rng(start).integers(5, 190, (count, 5, 5, 3), dtype=np.uint8)
    coarse[np.arange(count), :, :, labels] += 60
    return np.stack([Image.fromarray(one).resize((32, 32)) for one in coarse]), labels


def changed(images, change):
    return np.stack([change(Image.fromarray(one)).resize((32, 32)) for one in images])


def shots(images, labels, each):
    noise = np.random.default_rng(0).integers(-1, 2, (len(images) * each, 32, 32, 3))
    return (images.repeat(each, axis=0) + noise).clip(0, 255).astype(np.uint8), labels.repeat(each)


def together(*sets):
    return tuple(map(np.concatenate, zip(*sets, strict=True)))


def decoded(images, labels):
    return decode_all(Dataset.of("set", images, labels, classes="abc"), Preprocess(32, 32))


def recognised(seen, images, labels):
    return SeenImages.of(decoded(*seen)).recognises(Traces.of(decoded(images, labels)), labels)


@pytest.fixture(scope="module")
def trained():
    return demur.train(scenes(0, 150), **{**TINY, "epochs": 2})


@pytest.mark.parametrize("change", CHANGES)
def test_copies_are_recognised_and_new_images_are_not(change):
    images, labels = seen = scenes(0, 150)
    assert recognised(seen, changed(images, CHANGES[change]), labels).all()
    assert not recognised(seen, *scenes(1, 300)).any()


def test_new_parts_that_are_nearly_identical_are_not_copies():
    good = np.zeros(300, int)
    assert not recognised((tiles(300), good), tiles(300, seed=1), good).any()


def test_a_mirror_image_in_the_opposite_class_is_new():
    images, labels = seen = scenes(0, 60)
    assert not recognised(seen, images[:, :, ::-1].copy(), (labels + 1) % 3).any()


def test_a_fingerprint_does_not_give_its_picture_back():
    """Not even to someone who fits the way back on thousands of images of the same kind."""
    images = np.random.default_rng(0).integers(0, 256, (2000, 8, 8, 3), dtype=np.uint8)
    prints, pixels = (
        Traces.of_batch([], images).fingerprints[:, 0],
        images.reshape(2000, -1) - 128.0,
    )
    way_back = np.linalg.lstsq(prints[:1800], pixels[:1800], rcond=None)[0]
    assert np.var(prints[1800:] @ way_back - pixels[1800:]) > 0.7 * np.var(pixels)


def test_evaluate_and_compare_leave_training_images_out(trained, tmp_path):
    trained.save(tmp_path / "m.demur")
    (images, labels), new = scenes(0, 150), scenes(1, 45)
    mixed = together((changed(images, CHANGES["as JPEG"]), labels), new)
    counts, figures = trained.info()["images"], demur.evaluate(tmp_path / "m.demur", mixed)
    assert figures.seen == {"trained_on": counts["fit"], "set_threshold": counts["held_out"]}
    assert figures.known_images == 45 + counts["held_out"]
    assert figures.false_alarm_rate == demur.evaluate(trained, new).false_alarm_rate
    compared = demur.compare(trained, trained, mixed)
    assert compared.seen == figures.seen and compared.figures.false_alarms.images == 45


def test_images_that_set_the_threshold_measure_no_false_alarms(trained, tmp_path):
    site = demur.calibrate(trained, scenes(1, 45))
    figures = demur.evaluate(site, scenes(1, 45), report=tmp_path / "r.html")
    assert figures.false_alarm_rate is None and figures.known_images == 45
    assert "not measured" in (tmp_path / "r.html").read_text()


def test_outliers_that_were_trained_on_are_not_counted_as_caught(weights):
    model = demur.train(scenes(0, 60), backbone=weights, outliers=chequered(10), near_copies=False)
    assert demur.evaluate(model, scenes(1, 9), {"x": chequered(25)}).seen.trained_on == 10
    with pytest.raises(DemurError, match="trained on all the known images"):
        demur.evaluate(model, scenes(0, 60))


@pytest.mark.parametrize("is_labelled", [True, False])
def test_calibrate_leaves_copies_of_training_images_out(trained, is_labelled):
    images, labels = scenes(0, 150)
    mixed = together((changed(images, CHANGES["mirrored"]), labels), scenes(1, 30))
    info = demur.calibrate(trained, mixed if is_labelled else mixed[0]).info()
    assert info["calibrated_on"]["trained_on"] == trained.info()["images"]["fit"]
    assert info["calibration_images"] == 180 - info["calibrated_on"]["trained_on"]


@pytest.mark.parametrize(("count", "each"), [(12, 5), (3, 30)])
@pytest.mark.parametrize("confidence", [None, 0.95])
def test_many_shots_of_few_scenes_set_no_threshold(trained, count, each, confidence):
    with pytest.raises(DemurError, match=f"has {count} that can serve"):
        demur.calibrate(trained, shots(*scenes(1, count), each), confidence=confidence)


def test_coverage_counts_near_copies_once(trained):
    with pytest.raises(DemurError, match="needs at least 49"):
        demur.calibrate(trained, shots(*scenes(1, 30), 3), coverage=0.98)


@pytest.mark.parametrize("each", [3, 8])
def test_training_holds_out_enough_distinct_images(each):
    info = demur.train(shots(*scenes(0, 60), each), **{**TINY, "epochs": 1}).info()
    assert 19 <= info["calibration_images"] == info["images"]["calibrate"] / each


def test_images_that_vary_in_one_way_only_are_no_copies():
    random, labels = np.random.default_rng(0), np.arange(120) % 3
    y, x = np.mgrid[:32, :32]
    waves = [np.sin(0.7 * (x * np.cos(k) + y * np.sin(k)) + random.uniform(0, 6)) for k in labels]
    noisy = 128 + 90 * np.stack(waves) + random.normal(0, 12, (120, 32, 32))
    images = noisy.clip(0, 255).astype(np.uint8)
    model = demur.train((images[:45], labels[:45]), **{**TINY, "epochs": 1})
    assert model.info()["calibration_images"] == model.info()["images"]["calibrate"]
    for new in (images[45:], (images[45:], labels[45:])):
        assert demur.calibrate(model, new).info()["calibration_images"] >= 70


def test_an_error_bound_that_the_images_cannot_show_saves_nothing(weights, tmp_path):
    images, labels = overlapping(60)
    shuffled = images, np.random.default_rng(0).permutation(labels)
    with pytest.raises(DemurError, match="cannot show"):
        demur.train(shuffled, tmp_path / "m", backbone=weights, max_error=0.05, near_copies=False)
    assert not (tmp_path / "m").exists()


def test_a_class_that_was_copied_into_another_stops_training():
    images, labels = scenes(0, 90)
    copies = changed(images[labels == 0][:15], CHANGES["as JPEG"]), np.ones(15, int)
    with pytest.raises(DemurError, match="15 of the 30 images of '0' have a copy in another class"):
        demur.train(together((images, labels), copies), **TINY)
