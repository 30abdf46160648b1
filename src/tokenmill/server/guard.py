"""Who may call: the listening address, API keys and web origins."""

import hashlib
import hmac
import ipaddress
import socket
import ssl

from aiohttp import hdrs, web

from tokenmill.errors import InvalidRequestError, SettingsError
from tokenmill.settings import ServerSettings

_OPEN_ROUTES = ("/health", "/metrics")


def check_exposure(settings: ServerSettings) -> None:
    try:
        found = socket.getaddrinfo(settings.host, None, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        raise SettingsError(f"--host is {settings.host}, which is not an address or a known name.") from None
    loopback = all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
    if not loopback and not settings.api_key and not settings.allow_unauthenticated:
        raise SettingsError(
            f"--host {settings.host} would let other machines use the model with no key. "
            "Set --api-key or TOKENMILL_API_KEY, or pass --allow-unauthenticated."
        )


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = " and ".join(str(path) for path in (settings.ssl_certfile, settings.ssl_keyfile) if path)
    try:
        # With no password given, OpenSSL would wait for one on the terminal.
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except ssl.SSLError as error:
        raise SettingsError(
            f"{files} should hold a PEM certificate and its unencrypted key ({error.reason or 'unreadable'})."
        ) from None
    except OSError as error:
        raise SettingsError(f"Cannot read {files}: {error.strerror}.") from None
    return context


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class Guard:
    def __init__(self, settings: ServerSettings) -> None:
        self._keys = [_digest(key) for key in settings.api_key]
        self._origins = settings.allowed_origins

    def check(self, request: web.Request) -> dict[str, str] | None:
        """Raises if the caller may not pass. Returns the headers that answer a browser's preflight."""
        origin = request.headers.get(hdrs.ORIGIN)
        # Refused outright: a page can send a POST that needs no preflight, and the work would still be done.
        if origin is not None and not self._allows(origin):
            raise InvalidRequestError(
                f"Pages from {origin[:200]!a} may not call this server; see --allowed-origins.",
                code="origin_not_allowed",
            )
        if origin is not None and request.method == hdrs.METH_OPTIONS:
            asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
            return {
                "Access-Control-Allow-Methods": "GET, POST",
                "Access-Control-Allow-Headers": asked if asked.isascii() else "",
                "Access-Control-Max-Age": "600",
            }
        if self._keys and request.path not in _OPEN_ROUTES and not self.owner(request):
            raise InvalidRequestError(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `X-Api-Key: KEY`.",
                code="invalid_api_key",
            )
        return None

    def owner(self, request: web.Request) -> str | None:
        """Names the request's API key, if it has a right one. Anthropic's clients may send both headers."""
        if not self._keys:
            return None
        scheme, _, key = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        given = [
            _digest(each.strip())
            for each in (key * (scheme.lower() == "bearer"), request.headers.get("X-Api-Key", ""))
            if each
        ]
        return next((each.hex() for each in given for known in self._keys if hmac.compare_digest(each, known)), None)

    def cors_headers(self, request: web.Request) -> dict[str, str]:
        origin = request.headers.get(hdrs.ORIGIN)
        headers = {"Vary": "Origin"} if self._origins else {}
        if origin is not None and self._allows(origin):
            headers["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else origin
            headers["Access-Control-Expose-Headers"] = (
                "X-Request-Id, Request-Id, Retry-After, X-Tokenmill-Ignored-Fields"
            )
        return headers

    def _allows(self, origin: str) -> bool:
        return origin in self._origins or "*" in self._origins
