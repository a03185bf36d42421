"""What an editor, a type checker and `help` know of the public names."""

import inspect
import re
from dataclasses import fields

import pytest
from support import in_process

import demur
from demur.base.options import TrainOptions

PROGRAM = """import demur
model = demur.train("photos", epochs=3, false_alarm=0.1, losses=["cross-entropy"])
label: str | None = model.predict("a.jpg")[0].label
demur.train("photos", epocs=3)
demur.audit("photos", epochs="3")
demur.reproduce("headline", seed=1)
demur.trian("photos")
"""


def test_the_typed_keywords_are_the_options():
    assert demur.TrainKwargs.__annotations__.keys() == {one.name for one in fields(TrainOptions)}


def test_a_type_checker_rejects_wrong_options_and_only_those(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Without the large libraries' own types, which take a minute to read.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n[mypy-demur,demur.*]\nfollow_imports = silent\n"
    )
    result = in_process("-m", "mypy", "program.py", cwd=tmp_path)
    assert re.findall(r"program.py:(\d+): error", result.stdout) == list("4567"), result.stdout


@pytest.mark.parametrize("verb", ["train", "audit", "reproduce"])
def test_help_lists_the_options(verb):
    function = getattr(demur, verb)
    assert inspect.signature(function).parameters["false_alarm"].default == 0.05
    assert "epochs: Passes over the data." in function.__doc__


def test_every_public_name_says_what_it_is():
    things = {name: getattr(demur, name) for name in demur.__all__}
    docs = {name: one.__doc__ for name, one in things.items()}
    members = [name for name in dir(demur.Model) if not name.startswith("_")]
    docs |= {name: inspect.getdoc(getattr(demur.Model, name)) for name in members}
    # A dataclass or a named tuple without a docstring is given its signature as one.
    assert [n for n, doc in docs.items() if (doc or f"{n}(").startswith(f"{n}(")] == []
