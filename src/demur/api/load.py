"""Opening a model file or an exported one."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from demur.base.errors import DemurError, needing_the_full_install
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.runtime.exported import ExportedModel, is_exported

if TYPE_CHECKING:
    import torch

    from demur.model.model import Model


@sparing_the_host()
def load(
    path: PathLike,
    network: "torch.nn.Module | None" = None,
    device: "str | torch.device" = "auto",
    precision: str | None = None,
) -> "Model | ExportedModel":
    """Open a model file; this runs no code from it and needs no network connection.

    `network` is for a model made by `wrap` around anything but a timm model: an instance of the
    same architecture. Its weights come from the file. `precision` is as for `Model.to`.

    An exported file gives an ExportedModel, which predicts as a Model does, without torch.
    """
    if is_exported(path):
        if network is not None:
            raise DemurError("An exported file holds its network; leave out network=.")
        return ExportedModel(path, str(device), precision)
    with needing_the_full_install():
        _check_that_it_exists(path)
        from demur.model import model
    return model.load(path, network, device, precision)


def info_of(path: PathLike) -> dict[str, Any]:
    """A model file is described without its weights, so a wrapped one needs no network."""
    if is_exported(path):
        return ExportedModel(path, "cpu").info()
    _check_that_it_exists(path)
    from demur.formats import model_file

    return model_file.read(path, needs_weights=False).info()


def _check_that_it_exists(path: PathLike) -> None:
    if not Path(path).exists():
        raise DemurError(f"Cannot read the model {path}: there is no such file.")
