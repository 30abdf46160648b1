"""An endpoint's address and credentials, from any of the ways that people write its URL."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from yarl import URL

from tokenmill.errors import SettingsError
from tokenmill.settings.addresses import is_key, parse_url

Api = Literal["chat", "completions", "messages"]
ROUTES: dict[Api, str] = {"chat": "/chat/completions", "completions": "/completions", "messages": "/messages"}


def check_url(text: str) -> URL:
    try:
        url = parse_url(text)
    except ValueError as error:
        raise SettingsError(f"{error}.") from None
    if url.user or url.password:
        raise SettingsError("A URL may not hold a password. Give --api-key or --header.")
    return url


def check_key(key: str, source: str) -> str:
    if not is_key(key.strip()):
        raise SettingsError(f"{source} should be an API key, with no space or special character.")
    return key.strip()


@dataclass(frozen=True)
class Endpoint:
    # Ends where the routes begin, as in /v1.
    base: URL
    api: Api | None
    key: str | None = field(default=None, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, text: str, api: Api | None, key: str | None, headers: Sequence[str]) -> "Endpoint":
        url = check_url(text)
        path = url.path.rstrip("/")
        if path.endswith("/responses"):
            raise SettingsError("The Responses API cannot be measured. Give the base URL, which ends in /v1.")
        named = next((name for name, route in ROUTES.items() if path.endswith(route)), None)
        if named and api and named != api:
            raise SettingsError(f"The URL ends in {ROUTES[named]}, which is not the route of --api {api}.")
        if named:
            path = path.removesuffix(ROUTES[named])
        elif not re.search(r"/v\d", path):
            path += "/v1"
        pairs = [re.fullmatch(r"([\w-]+)\s*:\s*([ -~]*)", header.strip(), re.ASCII) for header in headers]
        if not all(pairs):
            raise SettingsError("--header should be written like 'Name: value'.")
        given = {pair[1].lower(): pair[2] for pair in pairs if pair}
        return cls(url.with_path(path).with_query(url.query), named or api, key and check_key(key, "--api-key"), given)

    def route(self, path: str) -> URL:
        return self.base.with_path(self.base.path.rstrip("/") + path).with_query(self.base.query)

    def root(self, path: str) -> URL:
        """A route beside /v1, such as /metrics."""
        return self.base.with_path(self.base.path.rstrip("/").removesuffix("/v1") + path)

    def __str__(self) -> str:
        # A query may hold a secret.
        return str(self.base.with_query(None))
