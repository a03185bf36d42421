"""Finding pretrained weights: in a local folder, in the hub's cache, or on the hub."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from demur.base.errors import DemurError, UnavailableError, first_line, unknown_name
from demur.networks.backbones import dinov2, siglip, timm_backbone
from demur.networks.backbones.hub import CONFIG, WEIGHTS, Repository, fetch, weights_in

DEFAULT = "dinov2-small"
PHOTO_SIDE = 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# At the revisions with which docs/results.md was measured, or which were the latest then.
_DINOV2 = {
    "dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "dinov2-with-registers-small": "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "dinov2-with-registers-base": "a1d738ccfa7ae170945f210395d99dde8adb1805",
    "dinov2-with-registers-large": "e4c89a4e05589de9b3e188688a303d0f3c04d0f3",
}
_SIGLIP = {
    "siglip-base": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "siglip2-base": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
}
_REPOSITORIES = {
    **{
        name: Repository(f"facebook/{name}", revision, licence="apache-2.0")
        for name, revision in _DINOV2.items()
    },
    **{
        name: Repository(f"google/{name}-patch16-224", revision, "vision_model.", "apache-2.0")
        for name, revision in _SIGLIP.items()
    },
}
_SET_BY_DEMUR = ("in_chans", "num_classes")
_TEXT_SIDE = "text_model."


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

    @property
    def patch_side(self) -> int:
        """In pixels. A convolutional network's last map has a place for every 32."""
        named = re.search(r"_patch(\d+)", self.architecture)
        return int(self.arguments.get("patch_size") or (named[1] if named else 32))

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
                    "file": str(self.folder / WEIGHTS),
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
            weights = self.to_timm(
                _image_side(weights_in(self.folder)), model.patch_embed.grid_size
            )
            model.load_state_dict({key: weights[key] for key in model.state_dict()})
            return model
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise DemurError(
                f"{weights_in(self.folder)} does not hold weights for {self.architecture} at this "
                f"size ({first_line(error)})."
            ) from error


def names_in(backbones: str) -> list[str]:
    """Several are joined by commas, which a folder's name may hold too."""
    names = [backbones] if Path(backbones).is_dir() else backbones.split(",")
    return list(dict.fromkeys(name.strip() for name in names))


def find(name: str, pretrained: bool, other_names: tuple[str, ...] = ()) -> TimmSource:
    """`name` is a folder, `dinov2-small` and its kin, a timm name, or a hub `owner/name`."""
    import timm

    if (Path(name) / CONFIG).exists():
        return _from_folder(Path(name), pretrained)
    if repository := _named_repository(name):
        return _from_folder(fetch(repository), pretrained)
    short = _short(name)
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
        folder = fetch(Repository(published.hf_hub_id), (WEIGHTS,))
        return _of_timm(short.partition(".")[0], folder, published.to_dict(), {})
    if Path(name).is_dir():
        raise DemurError(f"The weights folder {name} needs a {CONFIG} and a {WEIGHTS}.")
    if name.startswith("hf-hub:"):
        return _from_folder(fetch(Repository(name.removeprefix("hf-hub:"))), pretrained)
    raise unknown_name("backbone", name, [*other_names, *_REPOSITORIES, *timm.list_models()])


def licence_of(name: str) -> str | None:
    """Of a backbone's pretrained weights, as their publisher states it. None if that is unknown.

    `name` is as for `find`. Nothing is downloaded.
    """
    if repository := _named_repository(name):
        return repository.licence
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((Path(name) / CONFIG).read_text(encoding="utf-8-sig"))
        return config.get("pretrained_cfg", config).get("license") or None
    import timm

    with suppress(RuntimeError):
        return getattr(timm.get_pretrained_cfg(_short(name)), "license", None) or None
    return None


def is_published(name: str) -> bool:
    """Whether it is one of demur's named backbones."""
    return _named_repository(name) is not None


def _short(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("timm/")


def _named_repository(name: str) -> Repository | None:
    named = (one for key, one in _REPOSITORIES.items() if _short(name) in (key, one.name))
    return next(named, None)


def _image_side(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as stored:
        names = [name for name in list(stored.keys()) if not name.startswith(_TEXT_SIDE)]
        return {name: stored.get_tensor(name) for name in names}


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
    if not weights_in(folder).is_file():
        raise DemurError(f"The weights folder {folder} has no {WEIGHTS}.")
    weights = folder if pretrained else None
    try:
        config = json.loads((folder / CONFIG).read_text(encoding="utf-8-sig"))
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
        raise DemurError(f"{folder / CONFIG} describes no timm model, DINOv2 or SigLIP.") from error
