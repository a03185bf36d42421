"""Finds the package: above this folder in a checkout, and inside it in an unpacked sdist."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).parent
ROOT = HERE if (HERE / "src").is_dir() else HERE.parent
VERSION = runpy.run_path(str(ROOT / "src/demur/base/version.py"))["VERSION"]
PLACES = {
    "wheel": {"src/demur": "demur", "LICENSE": "demur/LICENSE"},
    "sdist": {"src/demur": "src/demur", "LICENSE": "LICENSE"},
}


class Sources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for source, place in PLACES[self.target_name].items():
            build_data["force_include"][str(ROOT / source)] = place
