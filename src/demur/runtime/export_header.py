"""An export's metadata. That of an earlier release is upgraded here, and then read strictly."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from demur.base.errors import DemurError
from demur.images.decode import Preprocess

FORMAT_VERSION = 3
Info = dict[str, Any]


@dataclass(frozen=True)
class ExportHeader:
    info: Info  # as `demur info --json` writes it
    classes: tuple[str, ...]
    preprocess: Preprocess
    false_alarm: float
    least_false_alarm: float  # that its calibration images allow
    most_false_alarms: float  # a bound on the true rate
    threshold: float | dict[str, float] | None
    precision: str

    @classmethod
    def read(cls, metadata: Mapping[str, str], name: str) -> "ExportHeader":
        if not {"classes", "preprocess", "false_alarm"} <= metadata.keys():
            raise DemurError(f"{name} is an ONNX file, but not one that `demur export` wrote.")
        try:
            version = int(metadata.get("format_version", 1))
            if version > FORMAT_VERSION:
                raise DemurError(
                    f"{name} has format version {version}, newer than this demur reads "
                    f"({FORMAT_VERSION}). Upgrade demur."
                )
            info = (
                json.loads(metadata["info"]) if version == FORMAT_VERSION else _upgraded(metadata)
            )
            info |= {"format_version": version, "classes": json.loads(metadata["classes"])}
            return cls(
                info,
                tuple(map(str, info["classes"])),
                Preprocess.from_dict(info["preprocess"]),
                float(info["false_alarm"]),
                float(info["least_false_alarm"]),
                float(info["export"]["most_false_alarms"]),
                info["threshold"],
                info["export"]["precision"],
            )
        except DemurError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise DemurError(f"{name} is damaged: its metadata is not valid ({error}).") from error


def _upgraded(metadata: Mapping[str, str]) -> Info:
    """Today's `info` for a released export. Version 2 lacks the tolerance of 8 bits. Version 1 has
    no `info`, and does not say how many images set its threshold, so this allows for the fewest."""
    rate = float(metadata["false_alarm"])
    info: Info = {
        "preprocess": json.loads(metadata["preprocess"]),
        "score": metadata["score"],
        "false_alarm": rate,
        "least_false_alarm": rate,
        "threshold": None,
        "export": {"precision": "float32", "most_false_alarms": min(0.99, 5 * rate)},
    } | json.loads(metadata.get("info", "{}"))
    info["export"]["score_tolerance"] = None
    return info
