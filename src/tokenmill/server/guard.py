"""Who may call: API keys and web origins."""

import hashlib
import hmac

from aiohttp import hdrs, web

from tokenmill.errors import InvalidRequestError
from tokenmill.net import incoming
from tokenmill.net.page import FILES, STATS
from tokenmill.settings import ServerSettings

_OPEN_ROUTES = ("/health", "/metrics", "/auth", STATS, *FILES)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class Guard:
    def __init__(self, settings: ServerSettings) -> None:
        self._keys = [_digest(key) for key in settings.api_key]
        self._origins = settings.allowed_origins

    def check(self, request: web.Request) -> dict[str, str] | None:
        """Raises if the caller may not pass. Returns the headers that answer a browser's preflight."""
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is not None and not (self._allows(origin) or incoming.is_own_page(request, origin, bool(self._keys))):
            raise incoming.foreign_origin(origin, "--allowed-origins")
        if origin is not None and request.method == hdrs.METH_OPTIONS:
            return incoming.preflight_headers(request)
        if self._keys and request.path not in _OPEN_ROUTES and not self.owner(request):
            raise InvalidRequestError(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `X-Api-Key: KEY`.",
                code="invalid_api_key",
            )
        return None

    def owner(self, request: web.Request) -> str | None:
        """Names the request's API key, if it has a right one."""
        given = list(map(_digest, incoming.credentials(request))) if self._keys else []
        return next((each.hex() for each in given for known in self._keys if hmac.compare_digest(each, known)), None)

    def cors_headers(self, request: web.Request) -> dict[str, str]:
        origin = request.headers.get(hdrs.ORIGIN)
        headers = {"Vary": "Origin"} if self._origins else {}
        if origin is not None and self._allows(origin):
            headers |= incoming.cors_headers("*" if "*" in self._origins else origin)
        return headers

    def _allows(self, origin: str) -> bool:
        return origin in self._origins or "*" in self._origins
