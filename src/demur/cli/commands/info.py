"""`demur info`."""

from demur.base.outputs import check_outputs
from demur.cli import summary
from demur.cli.arguments import (
    Json,
    ModelOrExport,
)
from demur.cli.ending import write_if_asked


def info(model: ModelOrExport, json_file: Json = None) -> None:
    """What a model is, and how it was made."""
    from demur.api.load import info_of

    check_outputs(figures=json_file)
    described = info_of(model)
    summary.show(described)
    write_if_asked(json_file, described)
