"""Weights from huggingface.co, by way of its cache."""

import errno
import json
import ssl
from pathlib import Path
from typing import Any, NamedTuple

from demur.base import environment
from demur.base.errors import UnavailableError, first_line
from demur.base.files import replacing
from demur.base.messages import say
from demur.base.progress import progress

WEIGHTS, CONFIG = "model.safetensors", "config.json"
IMAGE_SIDE = "vision.safetensors"  # cut from WEIGHTS by demur, and kept beside CONFIG
_PIECE_BYTES = 16 * 1024**2
_HEADER_BYTES = 1024**2  # SigLIP's header takes 50 kB


class Repository(NamedTuple):
    name: str
    revision: str | None = None  # None is the latest
    image_prefix: str | None = None  # of the tensors that are needed, where there is a text side
    licence: str | None = None


def fetch(repository: Repository, files: tuple[str, ...] = (CONFIG, WEIGHTS)) -> Path:
    """The folder that holds these files. IMAGE_SIDE may stand in for WEIGHTS."""
    from huggingface_hub import constants, hf_hub_download

    if folder := _cached(repository.name, files, repository.revision):
        return folder
    if environment.is_on("DEMUR_OFFLINE") or constants.HF_HUB_OFFLINE:
        if folder := _cached(repository.name, files, None):
            return folder
        switch = "HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "DEMUR_OFFLINE"
        raise _unavailable(repository, f"{switch} is set")
    say(f"Downloading {repository.name} from huggingface.co.")
    try:
        for file in files:
            if not (file == WEIGHTS and folder and _fetch_image_side(repository, folder)):
                found = hf_hub_download(repository.name, file, revision=repository.revision)
                folder = Path(found).parent
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise _unavailable(repository, _cause(error)) from error
    assert folder is not None
    return folder


def weights_in(folder: Path) -> Path:
    return folder / (IMAGE_SIDE if (folder / IMAGE_SIDE).is_file() else WEIGHTS)


def _cached(name: str, files: tuple[str, ...], revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    pinned: dict[str, Any] = {"revision": revision} if revision else {}
    first = try_to_load_from_cache(name, files[0], **pinned)
    is_whole = isinstance(first, str) and weights_in(Path(first).parent).is_file()
    return Path(str(first)).parent if is_whole else None


def _fetch_image_side(repository: Repository, folder: Path) -> bool:
    """A quarter of SigLIP 2's file. False if there is no such side, or the server has no ranges."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    if repository.image_prefix is None:
        return False
    url = hf_hub_url(repository.name, WEIGHTS, revision=repository.revision)

    def ask(start: int, end: int) -> Any:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
        reply = get_session().get(url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        reply.raise_for_status()
        return reply

    if (reply := ask(0, _HEADER_BYTES)).status_code != 206:
        return False
    base = 8 + int.from_bytes(reply.content[:8], "little")
    tensors = json.loads(reply.content[8:base])
    tensors = {key: one for key, one in tensors.items() if key.startswith(repository.image_prefix)}
    # They lie side by side, since the file is sorted by name.
    offsets = [offset for one in tensors.values() for offset in one["data_offsets"]]
    first, last = min(offsets), max(offsets)
    for one in tensors.values():
        one["data_offsets"] = [offset - first for offset in one["data_offsets"]]
    header, starts = json.dumps(tensors).encode(), range(first, last, _PIECE_BYTES)
    with (
        replacing(folder / IMAGE_SIDE) as scratch,
        scratch.open("wb") as file,
        progress("Downloading", len(starts)) as advance,
    ):
        file.write(len(header).to_bytes(8, "little") + header)
        for start in starts:
            end = min(start + _PIECE_BYTES, last)
            if file.write(ask(base + start, base + end).content) != end - start:
                raise ValueError("the server sent other bytes than were asked for")
            advance(1)
    return True


def _cause(error: BaseException) -> str:
    """The client wraps what went wrong, in classes that differ between its versions."""
    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner)
    for one in chain:
        kind = type(one).__name__
        status = getattr(getattr(one, "response", None), "status_code", None)
        if isinstance(one, ssl.SSLError) or "CERTIFICATE_VERIFY_FAILED" in str(one):
            return "the server's certificate is not trusted. Set SSL_CERT_FILE to your network's"
        if "Proxy" in kind or status == 407:
            return "the proxy refused. Check HTTPS_PROXY"
        if kind == "GatedRepoError":
            return "they are gated. Accept their terms, and log in with `hf auth login`"
        if status == 404 and "EntryNotFound" in kind:
            return f"it lacks {CONFIG} or {WEIGHTS}, and demur reads no pickled .bin file"
        if status == 429:
            return "the hub limits your requests (429). Wait, or log in with `hf auth login`"
        if status and status >= 500:
            return f"the hub is out of service ({status}). Try again later"
        if status:
            return f"there is no such repository, or you have no access to it ({status})"
        if getattr(one, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return "the disk is full. Free some space, or set HF_HOME to a folder with room"
        if getattr(one, "errno", None) in (errno.EACCES, errno.EROFS):
            return "the hub's cache cannot be written. Set HF_HOME to a folder that can"
    return f"the connection failed ({first_line(chain[-1]) or type(chain[-1]).__name__})"


def _unavailable(repository: Repository, cause: str) -> UnavailableError:
    return UnavailableError(
        f"The weights of {repository.name} are not on this machine and could not be downloaded: "
        f"{cause}. Or copy {CONFIG} and {WEIGHTS} from huggingface.co/{repository.name} into a "
        "folder and give --backbone FOLDER, or train without them with --recipe scratch."
    )
