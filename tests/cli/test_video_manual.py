"""docs/video.md, run as it is printed."""

import csv
import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

import manual
import numpy as np
import pandas as pd
import pytest
from support import CLASSES, chequered, tinted, write_images, write_video

import demur

*WALK, (_, WITH_A_DETECTOR), (_, ON_RAY) = manual.blocks(
    (Path(__file__).parents[2] / "docs/video.md").read_text()
)
# Ray looks for other machines as it starts, so it gets a network with only a loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c"]


def record(path, parts):
    frames = np.full((len(parts), 40, 48, 3), 128, np.uint8)
    frames[:, 4:36, 8:40] = parts
    write_video(Path(path), frames, codec="libx264rgb", form="rgb24", options={"crf": "0"})


def test_from_recordings_to_a_running_export(run, weights, tmp_path, monkeypatch, capsys):
    manual.enter_small_world(tmp_path, monkeypatch, weights)
    for take in range(3):
        images, labels = tinted(16, side=32, seed=take)
        for label, name in enumerate(CLASSES):
            record(f"takes/{name}/{take}.mp4", images[labels == label])
    known, labels = tinted(8, side=32, seed=9)
    record("shift.mp4", np.concatenate([known, chequered(6, side=32)]))

    manual.follow(WALK[:-1], run)
    capsys.readouterr()
    manual.follow(WALK[-1:], run)
    answers = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert answers[24:] == ["unknown"] * 6
    assert np.mean(np.array(CLASSES)[labels] == answers[:24]) > 0.75
    table = csv.DictReader(
        io.StringIO(run("predict", "line.demur", "shift.mp4", "--format=csv")[1])
    )
    assert [row["label"] or "unknown" for row in table] == answers


def test_behind_a_detector(frozen_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demur.load(frozen_file).save("boxes.demur")
    scene = chequered(1, side=32)[0]
    scene[4:20, 4:20] = tinted(1, seed=5)[0][0]
    write_images(tmp_path, [scene])
    Path("0.png").rename("photo.jpg")
    exec(WITH_A_DETECTOR, {})
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == [
        CLASSES[0],
        "unknown",
    ]


def test_an_archive_on_two_ray_workers(frozen_file, tmp_path):
    if subprocess.run(shlex.join([*ISOLATED, "ip link set lo up"]), shell=True).returncode:
        pytest.skip("needs unshare and ip, for a network of its own")
    demur.load(frozen_file).export(tmp_path / "line.onnx")
    write_images(tmp_path / "archive", np.concatenate([tinted(25, seed=5)[0], chequered(10)]))
    (tmp_path / "archive/broken.png").write_text("not an image")
    start = "import ray; ray.init(num_cpus=4, include_dashboard=False)\n"  # two to read and write
    (tmp_path / "score.py").write_text(start + ON_RAY)
    # With this file, Ray does not ask which cloud it is on.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run(
        [*ISOLATED, f"ip link set lo up && {shlex.quote(sys.executable)} score.py"],
        cwd=tmp_path,
        env={**os.environ, **settings, "HOME": str(tmp_path)},
        check=True,
        timeout=600,
    )
    found = pd.read_parquet(tmp_path / "scores").itertuples()
    expected = demur.load(tmp_path / "line.onnx").predict(tmp_path / "archive")
    assert {Path(row.path).name: (row.label, bool(row.error)) for row in found} == {
        Path(row.path).name: (row.label or "", bool(row.error)) for row in expected
    }
