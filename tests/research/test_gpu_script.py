"""benchmarks/gpu.py gets few chances on a GPU, so its longest part is rehearsed here."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from support import chequered, tinted

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.py"


def run_papers(folder, unknown):
    data = ["--unknown", unknown]
    for seed, role in enumerate(("train", "known")):
        images, labels = tinted(10, side=32, seed=seed)
        np.savez(path := folder / f"{role}.npz", images=images, labels=labels)
        data += [f"--{role}", path]
    tiny = ["--epochs", "1", "--limit", "30", "--set", "backbone=shallow", "width=0.05"]
    command = [sys.executable, SCRIPT, "--output", folder, "--only", "papers", *data, *tiny]
    code = subprocess.run(command, capture_output=True).returncode
    return code, json.loads((folder / "results.json").read_text())


def test_the_papers_part_needs_only_the_sets_that_it_is_given(tmp_path):
    np.savez(unknown := tmp_path / "unknown.npz", images=chequered(10, 32))
    code, results = run_papers(tmp_path, unknown)
    assert code == 0 and "failed" not in results["papers"]
    assert "| Final |" in results["papers"]["output"]


def test_empty_main_cells_are_a_failure(tmp_path):
    code, results = run_papers(tmp_path, "cifar100:test")
    assert code == 1 and results["papers"]["failed"]
    assert "CIFAR-100 is missing" in results["papers"]["output"]


def test_the_photo_part_trains_and_evaluates_on_its_own_sets(tmp_path, photos, others, weights):
    given = ["--only", "photos", "--photos", photos, others, "--also", "--backbone", weights]
    done = subprocess.run(
        [sys.executable, SCRIPT, "--output", tmp_path, *given], capture_output=True
    )
    found = json.loads((tmp_path / "results.json").read_text())["photos"]
    assert done.returncode == 0, found["output"]
    assert found["accuracy"] > 0.9 and found["unknown"]["others"]["auroc"] > 0.9
