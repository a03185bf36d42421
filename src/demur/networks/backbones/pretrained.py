"""Finding pretrained weights: in a local folder, in the hub's cache, or on the hub."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from demur.base.errors import DemurError, UnavailableError, first_line, unknown_name
from demur.base.messages import say
from demur.networks.backbones import dinov2, siglip, timm_backbone

DEFAULT = "dinov2-small"
PHOTO_SIDE = 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_REPOSITORIES = {
    **{
        f"dinov2-{kind}{size}": f"facebook/dinov2-{kind}{size}"
        for kind in ("", "with-registers-")
        for size in ("small", "base", "large")
    },
    "siglip-base": "google/siglip-base-patch16-224",
    "siglip2-base": "google/siglip2-base-patch16-224",
}
_SET_BY_DEMUR = ("in_chans", "num_classes")
_WEIGHTS, _CONFIG = "model.safetensors", "config.json"


class RefusedError(UnavailableError):
    """The hub answered, but without these weights."""


@dataclass(frozen=True)
class TimmSource:
    """A timm architecture and, if it is pretrained, the folder with its weights."""

    architecture: str
    folder: Path | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    side: int = PHOTO_SIDE
    to_timm: Callable[..., dict[str, Any]] | None = None  # for weights under their authors' names

    @property
    def suits_eight_bits(self) -> bool:
        """The families on which 8 bits were compared with float32."""
        return self.to_timm is not None

    def create(self, height: int, width: int) -> tuple[Any, dict[str, Any]]:
        """The model for this input size, and the arguments that make it again."""
        sized = {**self.arguments, "img_size": [height, width]}
        try:
            return self._create(sized), sized
        except TypeError:  # only models with a position table take a size
            return self._create(self.arguments), self.arguments

    def _create(self, arguments: dict[str, Any]) -> Any:
        import timm

        if self.folder is None:
            return timm_backbone.create(self.architecture, arguments)
        timm_backbone.check(self.architecture, arguments)
        try:
            if self.to_timm is None:
                # Any number of classes but 0 makes timm drop the file's own head.
                place = {
                    "file": str(self.folder / _WEIGHTS),
                    "custom_load": False,
                    "num_classes": 1,
                }
                return timm.create_model(
                    self.architecture,
                    True,
                    pretrained_cfg_overlay=place,
                    num_classes=0,
                    **arguments,
                )
            model = timm_backbone.create(self.architecture, arguments)
            weights = self.to_timm(load_file(self.folder / _WEIGHTS), model.patch_embed.grid_size)
            model.load_state_dict({key: weights[key] for key in model.state_dict()})
            return model
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise DemurError(
                f"{self.folder / _WEIGHTS} does not hold weights for {self.architecture} at this "
                f"size ({first_line(error)})."
            ) from error


def names_in(backbones: str) -> list[str]:
    """Several are joined by commas, which a folder's name may hold too."""
    names = [backbones] if Path(backbones).is_dir() else backbones.split(",")
    return list(dict.fromkeys(name.strip() for name in names))


def find(
    name: str, pretrained: bool, other_names: tuple[str, ...] = (), download: bool = True
) -> TimmSource:
    """`name` is a folder, `dinov2-small` and its kin, a timm name, or a hub `owner/name`."""
    import timm

    if (Path(name) / _CONFIG).exists():
        return _from_folder(Path(name), pretrained)
    short = name.removeprefix("hf-hub:").removeprefix("timm/")
    if short in _REPOSITORIES or short in _REPOSITORIES.values():
        return _from_folder(_fetch(_REPOSITORIES.get(short, short), name, download), pretrained)
    if ":" not in short and timm.is_model(short):
        if not pretrained:
            return TimmSource(short.partition(".")[0])
        try:
            published = timm.get_pretrained_cfg(short)
        except RuntimeError:
            raise unknown_name("backbone", name, timm.list_pretrained()) from None
        if published is None or not published.hf_hub_id:
            raise UnavailableError(f"timm has no weights for '{name}'. Add --no-pretrained.")
        # timm itself downloads no config, so its cache may hold the weights alone.
        folder = _fetch(published.hf_hub_id, name, download, files=(_WEIGHTS,))
        return _of_timm(short.partition(".")[0], folder, published.to_dict(), {})
    if Path(name).is_dir():
        raise DemurError(f"The weights folder {name} needs a {_CONFIG} and a {_WEIGHTS}.")
    if name.startswith("hf-hub:"):
        return _from_folder(_fetch(name.removeprefix("hf-hub:"), name, download), pretrained)
    raise unknown_name("backbone", name, [*other_names, *_REPOSITORIES, *timm.list_models()])


def _fetch(
    repository: str, name: str, download: bool, files: tuple[str, ...] = (_CONFIG, _WEIGHTS)
) -> Path:
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

    cached = [try_to_load_from_cache(repository, file) for file in files]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[-1])).parent
    missing = (
        f"The weights of '{name}' are not on this machine and could not be downloaded. "
        f"Copy {_CONFIG} and {_WEIGHTS} from huggingface.co/{repository} into a folder and "
        "give --backbone FOLDER, or train without them with --recipe scratch."
    )
    if not download or constants.HF_HUB_OFFLINE:
        raise UnavailableError(missing)
    say(f"Downloading {repository} from huggingface.co.")
    try:
        fetched = [hf_hub_download(repository, file) for file in files]
        return Path(fetched[-1]).parent
    except GatedRepoError as error:
        raise RefusedError(
            f"The weights of '{name}' are gated. Accept the terms at huggingface.co/{repository}, "
            "and log in with `hf auth login`."
        ) from error
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        if "EntryNotFound" in type(error).__name__ and isinstance(error, HfHubHTTPError):
            raise RefusedError(
                f"huggingface.co/{repository} lacks {' or '.join(files)}. demur reads no pickled "
                "weights, such as a .bin file."
            ) from error
        was_answered = any(isinstance(one, HfHubHTTPError) for one in (error, error.__cause__))
        raise (RefusedError if was_answered else UnavailableError)(missing) from error


def _of_timm(
    architecture: str, folder: Path | None, published: dict[str, Any], arguments: dict[str, Any]
) -> TimmSource:
    native_side = published.get("input_size", [PHOTO_SIDE])[-1]
    return TimmSource(
        architecture,
        folder,
        {name: value for name, value in arguments.items() if name not in _SET_BY_DEMUR},
        tuple(published.get("mean", IMAGENET_MEAN)),
        tuple(published.get("std", IMAGENET_STD)),
        PHOTO_SIDE if "dinov2" in architecture else native_side,
    )


def _from_folder(folder: Path, pretrained: bool) -> TimmSource:
    if not (folder / _WEIGHTS).is_file():
        raise DemurError(f"The weights folder {folder} has no {_WEIGHTS}.")
    weights = folder if pretrained else None
    try:
        config = json.loads((folder / _CONFIG).read_text(encoding="utf-8-sig"))
        if config.get("model_type") in ("dinov2", "dinov2_with_registers"):
            registers = config.get("num_register_tokens", 0)
            architecture = dinov2.architecture_for(config["hidden_size"], registers)
            return TimmSource(architecture, weights, to_timm=dinov2.to_timm)
        if config.get("model_type") in ("siglip", "siglip_vision_model"):
            tower = config.get("vision_config", config)
            architecture, side = siglip.architecture_for(tower), tower.get("image_size", PHOTO_SIDE)
            return TimmSource(
                architecture,
                weights,
                siglip.ARGUMENTS,
                siglip.MEAN,
                siglip.STD,
                side,
                siglip.to_timm,
            )
        published, arguments = config.get("pretrained_cfg", config), config.get("model_args", {})
        return _of_timm(config["architecture"], weights, published, arguments)
    except (json.JSONDecodeError, KeyError, AttributeError) as error:
        raise DemurError(
            f"{folder / _CONFIG} describes no timm model, DINOv2 or SigLIP."
        ) from error
