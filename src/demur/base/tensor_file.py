"""Safetensors with JSON metadata: the form of model files and checkpoints. No pickle."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from demur.base.errors import DemurError
from demur.base.files import PathLike, replacing

MAX_HEADER_BYTES = 100_000_000
_KEY = "demur"


def digest(tensors: Mapping[str, Tensor]) -> str:
    state = hashlib.sha256()
    for name in sorted(tensors):
        state.update(name.encode())
        state.update(tensors[name].detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def write(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, Tensor], content: dict[str, Any]
) -> None:
    plain = _unshared(tensors)
    header = {"kind": kind, "format_version": version, "sha256": digest(plain), **content}
    with replacing(path) as scratch:
        scratch.write_bytes(save(plain, {_KEY: json.dumps(header)}))


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tied weights, so those alone are copied."""
    plain, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    return plain


def read(path: PathLike, kind: str, newest: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    _check_header_size(Path(path), kind)
    try:
        with safe_open(path, "pt") as stored, ThreadPoolExecutor(1) as pool:
            header = _header(path, kind, newest, stored.metadata() or {})
            views = {name: stored.get_tensor(name) for name in list(stored.keys())}
            found = pool.submit(digest, views)
            # Copied, since the file may be replaced.
            tensors = {name: view.clone() for name, view in views.items()}
    except (SafetensorError, json.JSONDecodeError) as error:
        raise DemurError(
            f"{path} is cut off or damaged: its header does not match its contents ({error})."
        ) from error
    if found.result() != header.get("sha256"):
        raise DemurError(f"{path} is damaged: its checksum does not match. Copy it again.")
    return tensors, header


def _check_header_size(path: Path, kind: str) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise DemurError(f"Cannot read the {kind} {path}: {error.strerror}.") from error
    if start[8:] != b"{":
        raise DemurError(f"{path} is not a demur {kind} file.")
    claimed = int.from_bytes(start[:8], "little")
    if claimed > min(MAX_HEADER_BYTES, path.stat().st_size):
        raise DemurError(f"{path} is cut off or damaged: its header claims {claimed:,} bytes.")


def _header(path: PathLike, kind: str, newest: int, metadata: dict[str, str]) -> dict[str, Any]:
    header = json.loads(metadata.get(_KEY, "{}"))
    if not isinstance(header, dict) or not isinstance(header.get("format_version"), int):
        raise DemurError(f"{path} is a safetensors file, but not a demur {kind}.")
    if header.get("kind") != kind:
        raise DemurError(f"{path} is a demur {header.get('kind')}, not a {kind}.")
    if header["format_version"] > newest:
        raise DemurError(
            f"{path} has format version {header['format_version']}, newer than this demur reads "
            f"({newest}). Upgrade demur."
        )
    return header
