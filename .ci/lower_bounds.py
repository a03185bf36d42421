"""Prints each dependency of demur and of its extras, pinned to its lower bound."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = {**project["optional-dependencies"], "all": [], "dev": []}
for requirements in (project["dependencies"], *extras.values()):
    for requirement in requirements:
        name, bound = requirement.split(">=")
        print(f"{name}=={bound}")
