"""Who may use a server: the names that it answers to, the pages that may call it, and its key."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from demur.base import environment
from demur.base.errors import DemurError

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_HOST_NAME = r"[a-z0-9._-]+|\[[0-9a-f:.]+\]"


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"  # the address to listen on
    key: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()  # further names, such as a proxy's

    @classmethod
    def of(
        cls,
        host: str,
        key_file: Path | None = None,
        no_key: bool = False,
        allowed_hosts: Sequence[str] = (),
    ) -> "Access":
        """From the command's options and `$DEMUR_KEY`. No server is open by accident."""
        access = cls(host, _key(key_file), tuple(name.lower() for name in allowed_hosts))
        for name in access.allowed_hosts:
            if not re.fullmatch(_HOST_NAME, name):
                raise DemurError(f"--allow-host takes a name alone, with no port, not '{name}'.")
        if no_key and access.key:
            raise DemurError(f"--no-key contradicts the key in {key_file or 'DEMUR_KEY'}.")
        if not (access.is_loopback or access.key or no_key):
            raise DemurError(
                f"Other machines can reach '{host}', so the server needs a key: give --key-file "
                "FILE, or set DEMUR_KEY. With --no-key, anyone who reaches it may use it."
            )
        return access

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def url_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host.lower()

    @property
    def is_loopback(self) -> bool:
        try:
            found = socket.getaddrinfo(self.host or "0.0.0.0", None, self.family)
        except (OSError, UnicodeError) as error:
            raise DemurError(f"Cannot listen on {self.host}: there is no such address.") from error
        return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def guard(app: Starlette, access: Access, public: Collection[str] = ()) -> None:
    """Call it after any other middleware is added, so that it runs first. The `public` routes
    need no key: a page must load before it can ask for one."""
    app.add_middleware(_OriginAndKey, access=access, public=public)
    # A web page can point its own name at this machine. Elsewhere, the names are not known.
    if access.is_loopback or access.allowed_hosts:
        names = [*_LOOPBACK_NAMES, access.url_host, *access.allowed_hosts]
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=names, www_redirect=False)


@dataclass
class _OriginAndKey:
    app: ASGIApp
    access: Access
    public: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refusal or self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if "origin" in headers and not self._is_own(headers["origin"], headers.get("host", "")):
            detail = "Pages of other sites may not call this server. See --allow-host."
            return JSONResponse({"detail": detail}, 403)
        if self.access.key is None or scope["path"] in self.public:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode(), self.access.key.encode())
        if scheme.lower() == "bearer" and is_right:
            return None
        detail = "Send the server's key in the header 'Authorization: Bearer KEY'."
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})

    def _is_own(self, origin: str, host: str) -> bool:
        found = re.fullmatch(rf"https?://({_HOST_NAME})(:\d+)?", origin.lower())
        if found is None:
            return False
        name, port = found[1], found[2] or ""
        aliases = _LOOPBACK_NAMES if name in _LOOPBACK_NAMES else [name]
        return name in self.access.allowed_hosts or host.lower() in [one + port for one in aliases]


def _key(key_file: Path | None) -> str | None:
    if key_file is None:
        key = (environment.text("DEMUR_KEY") or "").strip()
        if not key:
            return None
    else:
        try:
            key = key_file.read_text("utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise DemurError(f"Cannot read the key in {key_file}: {error.strerror}.") from error
    if not re.fullmatch("[!-~]+", key):
        raise DemurError(
            f"{key_file or 'DEMUR_KEY'} must hold the key alone: one word of ASCII letters, digits "
            "and punctuation, which a header can carry."
        )
    return key
