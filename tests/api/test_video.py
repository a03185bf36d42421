"""Videos and a region, through the verbs."""

import csv
import io
import weakref

import numpy as np
import pytest
from PIL import Image
from support import CLASSES, chequered, scores_of, tiles, tinted, write_images, write_video

import demur
from demur import DemurError
from demur.calibration import splits
from demur.datasets import streaming
from demur.datasets.resolve import DataOptions, resolve
from demur.images import video

FRAMES = np.concatenate([tinted(3, seed=4)[0], chequered(3)])
LOSSLESS = {"codec": "ffv1", "form": "bgr0"}


@pytest.fixture
def clip(tmp_path):
    return write_video(tmp_path / "line.mkv", FRAMES, **LOSSLESS)


@pytest.mark.parametrize("name", ["line.mkv", "line.png", "line.webp", "line.tif"])
def test_each_frame_gets_the_row_of_that_image(tmp_path, model, clip, name):
    if name != clip.name:
        first, *rest = map(Image.fromarray, FRAMES)
        first.save(tmp_path / name, save_all=True, append_images=rest, lossless=True)
    rows, expected = model.predict([tmp_path / name]), scores_of(model.predict(FRAMES))
    assert [(row.path, row.frame) for row in rows] == [(str(tmp_path / name), n) for n in range(12)]
    assert scores_of(rows) == pytest.approx(expected, abs=0.01)
    some = list(model.stream(tmp_path / name, every=5))
    assert [row.frame for row in some] == [0, 5, 10]
    assert scores_of(some) == pytest.approx(expected[::5], abs=0.01)


def test_photos_and_a_cut_off_video_share_one_table(run, model_file, clip, tmp_path):
    write_images(tmp_path, FRAMES[:1])
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 3 // 4])
    code, out, _ = run("predict", model_file, tmp_path, "--format", "csv", "--every", "2")
    still, *frames, last = csv.DictReader(io.StringIO(out))
    assert code == 1 and list(still)[-2:] == ["error", "frame"] and still["frame"] == ""
    assert [row["frame"] for row in frames[:3]] == ["0", "2", "4"] and "cut off" in last["error"]
    assert "line.mkv#frame=2\n" in run("predict", model_file, clip)[1]
    assert "every must" in run("predict", model_file, clip, "--every", "0")[2]


def test_a_long_video_is_never_held_at_full_size(model, tmp_path, monkeypatch):
    made, most, convert = [], 0, video._pixels

    def counting(*arguments):
        nonlocal most
        pixels = convert(*arguments)
        made.append(weakref.ref(pixels))
        most = max(most, sum(one() is not None for one in made))
        return pixels

    monkeypatch.setattr(video, "_pixels", counting)
    assert len(model.predict(write_video(tmp_path / "a.mp4", [*FRAMES] * 25))) == len(made) == 300
    assert most <= 2 * streaming.THREADS + 4


def test_review_names_frames_and_sorts_them_as_images(frozen_file, tmp_path):
    frames = np.concatenate([tinted(8, seed=7)[0], chequered(12)])
    path = write_video(tmp_path / "line.mkv", frames, **LOSSLESS)
    figures = demur.review(frozen_file, path, sort=tmp_path / "out", report=tmp_path / "r.html")
    assert {f"{path}#frame={number}" for number in range(24, 36)} <= set(figures["flagged"])
    copies = sorted((tmp_path / "out").glob("*/*"), key=lambda one: one.name)
    assert copies[30].name == "line-frame-000030.png"
    assert np.array_equal([Image.open(one) for one in copies], frames)
    assert demur.review(frozen_file, path, every=3)["images"] == 12


def write_recordings(folder, takes, length):
    for take in range(takes):
        images, labels = tinted(length, seed=take)
        for label, name in enumerate(CLASSES):
            write_video(folder / name / f"{take}.mkv", images[labels == label], **LOSSLESS)
    return folder


@pytest.fixture
def folded(monkeypatch):
    """The paths of the images in each fold of a run."""
    found, folds = {}, splits.folds

    def noting(images, *rest):
        fold = folds(images, *rest)
        found.update(zip(map(images.dataset.path, range(len(fold))), fold, strict=True))
        return fold

    monkeypatch.setattr(splits, "folds", noting)
    return found


def test_the_frames_of_a_video_stay_in_one_fold(tmp_path, weights, folded):
    demur.train(write_recordings(tmp_path, 4, 12), backbone=weights, every=2, quiet=True)
    assert len(folded) == 72 and len(set(folded.values())) > 1
    assert len({(path.partition("#")[0], fold) for path, fold in folded.items()}) == 12


def test_a_lone_video_is_held_out_by_stretches_of_time(tmp_path, weights, folded, caplog):
    demur.train(write_recordings(tmp_path, 1, 40), backbone=weights, near_copies=False)
    stretches = np.reshape(list(folded.values()), (30, 4))
    assert (stretches == stretches[:, :1]).all() and len(np.unique(stretches)) == 5
    assert "Too few videos" in caplog.text


def test_a_video_counts_once_in_a_promise_with_a_confidence(frozen_file, tmp_path):
    path = write_video(tmp_path / "later.mkv", tinted(30, seed=8)[0], **LOSSLESS)
    with pytest.raises(DemurError, match="has 1 that can serve"):
        demur.calibrate(frozen_file, path, confidence=0.9)


def test_a_table_labels_videos_or_single_frames(tmp_path, clip):
    (table := tmp_path / "a.csv").write_text("path,label,frame\nline.mkv,b,7\nline.mkv,a,2\n")
    dataset = resolve(table).labelled("train")
    assert np.array_equal([dataset.source(row).picture() for row in (0, 1)], FRAMES[[7, 2]])
    assert len(set(dataset.groups)) == 1
    table.write_text("path,label,group\nline.mkv,a,Monday\n")
    assert list(resolve(table, DataOptions(every=4)).labelled("train").groups) == ["Monday"] * 3


def test_the_motion_of_a_live_photo_is_no_video(model, tmp_path):
    def as_live(stream):
        stream.container.metadata["com.apple.quicktime.content.identifier"] = "1"

    for name, prepare in (("IMG_1", as_live), ("IMG_2", None), ("IMG_3", as_live)):
        path = tmp_path / f"{name}.MOV"
        write_video(path, FRAMES[:2], prepare=prepare, movflags="use_metadata_tags")
        if name != "IMG_3":
            Image.fromarray(FRAMES[0]).save(path.with_suffix(".JPG"))
    assert [row.frame for row in model.predict(tmp_path)] == [None, None, 0, 1, 0, 1]


def in_a_scene(parts, seed):
    """With clutter around the region that is never the same twice."""
    scenes = np.random.default_rng(seed).integers(0, 256, (len(parts), 48, 96, 3), np.uint8)
    scenes[:, 8:40, 40:72] = parts
    return scenes


def test_a_region_is_kept_in_the_file_and_the_export(run, weights, tmp_path):
    good = write_images(tmp_path / "good", in_a_scene(tiles(30), 0))
    file, flags = tmp_path / "m.demur", ("--one-class", "--backbone", weights)
    code, out, err = run("train", good, "-o", file, *flags, "--region", "40,8,32,32")
    assert code == 0 and "40,8,32,32" in out + err
    model = demur.load(file)
    assert model.info()["preprocess"]["region"] == [40, 8, 32, 32]

    parts = np.concatenate([tiles(2, 5), tiles(2, 6, crack_at=(8, 16))])
    of_parts = demur.train(tiles(30), backbone=weights, one_class=True, quiet=True).predict(parts)
    model.export(tmp_path / "m.onnx")
    for one in (model, demur.load(tmp_path / "m.onnx")):
        rows = one.predict(in_a_scene(parts, 1))
        assert scores_of(rows) == pytest.approx(scores_of(of_parts), abs=0.01)
        heat = one.heat_maps(in_a_scene(parts, 2))[-1]
        row, column = np.unravel_index(heat.argmax(), heat.shape)
        assert heat.shape == (48, 96) and 16 <= row < 24 and 56 <= column < 64
        assert np.count_nonzero(heat) == np.count_nonzero(heat[8:40, 40:72])
        assert "does not contain the region" in one.predict(parts[:1])[0].error


@pytest.mark.parametrize("region", ["1,2,3", "0,0,0,5", "-1,0,5,5", "0.1,0.1,0.5,0.5", "9,9,16,16"])
def test_a_region_that_cannot_be_cut_stops_the_run(photos, weights, region):
    with pytest.raises(DemurError, match="region"):
        demur.train(photos, backbone=weights, region=region)
