import pytest

from demur import DemurError
from demur.base.options import TrainOptions, parse_assignments

CONFIG = 'recipe = "plain"\nfalse-alarm = 0.1\nEpochs = 3\nlosses = ["cross-entropy"]\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (path := tmp_path / "c.toml").write_bytes(CONFIG.replace("\n", ending).encode(encoding))
    expected = TrainOptions(recipe="plain", false_alarm=0.1, epochs=3, losses=("cross-entropy",))
    assert TrainOptions.gather({}, path) == expected


def test_given_options_override_the_config(tmp_path):
    (path := tmp_path / "c.toml").write_text(CONFIG)
    options = TrainOptions.gather({"minutes": 2, "recipe": None}, path)
    assert (options.recipe, options.minutes, options.epochs) == ("plain", 2, None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epocs": 3}, "Did you mean 'epochs'"),
        ({"folds": "orderd"}, "Did you mean 'ordered'"),
        ({"epochs": "3"}, "epochs must be a whole number"),
        ({"epochs": True}, "epochs must be a whole number"),
        ({"epochs": 0}, "epochs must lie between"),
        ({"false_alarm": 5}, "0.05 means 5%"),
        ({"false_alarm": float("nan")}, "between 0 and 1"),
        ({"flips": "no"}, "true or false"),
        ({"epochs": 1, "minutes": 1}, "not both"),
        ({"train": {"epochs": 1}}, "top of the file"),
        ({"batch-size": 2, "batch_size": 4}, "twice"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(DemurError, match=message):
        TrainOptions.gather(given)


def test_broken_toml_names_its_line(tmp_path):
    (path := tmp_path / "c.toml").write_text("epochs = 3\nfalse_alarm = 0,05\n")
    with pytest.raises(DemurError, match="line 2"):
        TrainOptions.gather({}, path)


def test_assignments_are_typed():
    found = parse_assignments(["batch-size=8", "backbone=shallow", "flips=false"])
    assert found == {"batch_size": 8, "backbone": "shallow", "flips": False}
