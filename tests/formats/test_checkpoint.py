import json
import shutil
from pathlib import Path

import pytest

import demur
from demur.base import tensor_file
from demur.formats import checkpoint
from demur.training import checkpoints

STORED = Path(__file__).parents[1] / "model" / "stored"
COMMAND = {"recipe": "scratch", "width": 0.02, "epochs": 12, "false_alarm": 0.2, "resume": True}


@pytest.fixture
def resume(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MOST_TIME_SAVING", float("inf"))

    def resume(name, data, **options):
        if not (path := tmp_path / name).exists():
            shutil.copy(STORED / name, path)
        return demur.train(STORED / data, checkpoint=path, **{**COMMAND, **options})

    return resume


@pytest.mark.parametrize(
    ("name", "data", "has_shuffled_term"),
    [
        ("v1-checkpoint.demur", "training.npz", False),
        ("v1-checkpoint-deep.demur", "training-deep.npz", False),
        ("v1-checkpoint-copies.demur", "training-copies.npz", True),
        ("v2-checkpoint.demur", "training-copies.npz", True),
    ],
)
def test_each_releases_checkpoint_goes_on_as_it_began(
    name, data, has_shuffled_term, resume, tmp_path, capsys
):
    """On other images than its own, a checkpoint is refused."""
    record = resume(name, data, log=tmp_path / "log.jsonl").info()
    assert "Resuming stage 1 at step 4" in capsys.readouterr().err
    epochs = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert ["shuffled" in epoch for epoch in epochs] == [has_shuffled_term] * 12
    assert record["flips"] and record["turns"] and record["warps"]

    rewritten = tensor_file.read(tmp_path / name, "checkpoint", checkpoint.FORMAT_VERSION)[1]
    assert rewritten["format_version"] == checkpoint.FORMAT_VERSION
    resume(name, data)
    assert "Resuming stage 1 at step 12" in capsys.readouterr().err


def test_an_option_may_name_what_the_run_chose_but_not_change_it(resume):
    stored = "v1-checkpoint.demur", "training.npz"
    with pytest.raises(demur.DemurError, match="different flips"):
        resume(*stored, flips=False)
    assert resume(*stored, flips=True, batch_size=32).info()["epochs"] == 12


@pytest.mark.parametrize(
    "damage",
    [
        lambda header: header.pop("selection"),
        lambda header: header["plan"].pop("flips"),
        lambda header: header["plan"].update(unheard_of=1),
        lambda header: header.update(run=None),
    ],
)
def test_a_header_with_a_setting_too_few_or_too_many_is_refused(damage, tmp_path):
    checkpoint.write(path := tmp_path / "c", checkpoint.read(STORED / "v1-checkpoint.demur"))
    tensors, header = tensor_file.read(path, "checkpoint", checkpoint.FORMAT_VERSION)
    damage(header)
    tensor_file.write(path, "checkpoint", checkpoint.FORMAT_VERSION, tensors, header)
    with pytest.raises(demur.DemurError, match="damaged"):
        checkpoint.read(path)
