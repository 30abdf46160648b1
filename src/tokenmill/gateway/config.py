"""Reads the gateway's config, with all the secrets and files that it refers to."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import ValidationError

from tokenmill.errors import SettingsError, first_fault
from tokenmill.net.client import read_authority
from tokenmill.settings.documents import Draft, KeyPath, Part
from tokenmill.settings.fleet import Fleet, Storage
from tokenmill.settings.gateway import GatewaySettings, KeySettings, StoreSettings
from tokenmill.settings.references import Secret, check_address
from tokenmill.settings.values import did_you_mean

# A reload cannot change these.
AT_START = ("host", "port", "ssl_certfile", "ssl_keyfile", "store", "access_log", "otlp_traces_endpoint")
BACKEND_KEY, STORE_PASSWORD = "TOKENMILL_BACKEND_API_KEY", "TOKENMILL_STORE_PASSWORD"


@dataclass(frozen=True)
class Config:
    fleet: Fleet
    secrets: dict[Secret | None, str] = field(repr=False)
    authorities: dict[Path | None, str] = field(repr=False)
    """The text of each ca_file."""

    @property
    def files(self) -> list[Path]:
        return [*filter(None, self.authorities), *(secret.file for secret in self.secrets if secret and secret.file)]


def parts_of(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    yield path, value
    for name, inner in value.items() if isinstance(value, dict) else value if isinstance(value, Part) else ():
        yield from parts_of(inner, (*path, name))


def _storage(text: str) -> Storage:
    secret = {"password": {"env": STORE_PASSWORD}} if "://" in text and os.environ.get(STORE_PASSWORD) else {}
    try:
        return Storage.model_validate({"valkey" if "://" in text else "sqlite": text, **secret})
    except ValidationError as error:
        raise SettingsError(f"--store: {first_fault(error)[1]}") from None


def _draft(settings: GatewaySettings) -> Draft[Fleet]:
    if bool(settings.config) == bool(settings.backend):
        raise SettingsError("Give either --config fleet.yaml or --backend URL.")
    if settings.config:
        return Draft(Fleet, settings.config)
    try:
        backends: dict[str, object] = {"endpoints": list(dict.fromkeys(map(check_address, settings.backend)))}
    except ValueError as error:
        raise SettingsError(f"--backend: {error}".replace("give api_key", f"set {BACKEND_KEY}")) from None
    backends |= {"api_key": {"env": BACKEND_KEY}} if os.environ.get(BACKEND_KEY) else {}
    draft = Draft(Fleet, None)
    draft.set(("deployments",), {"backends": backends}, "--backend")
    return draft


def load_config(settings: GatewaySettings) -> Config:
    draft = _draft(settings)
    for name in ("host", "port"):
        if value := getattr(settings, name):
            draft.set(("gateway", name), value, f"--{name}")
    if settings.store:
        draft.set(("gateway", "store"), _storage(settings.store), "--store")
    if settings.allow_unauthenticated:
        draft.set(("gateway", "identity", "required"), False, "--allow-unauthenticated")
    for name in (fleet := draft.check()).managed:
        raise SettingsError(
            f"{draft.place('deployments', name)}: has no endpoints or dns. To start its replicas, use `tokenmill up`."
        )
    return read_references(draft, fleet)


def read_references(draft: Draft[Fleet], fleet: Fleet) -> Config:
    config = Config(fleet, {}, {})
    for path, value in parts_of(config.fleet):
        try:
            if isinstance(value, Secret):
                config.secrets[value] = value.read()
            elif isinstance(value, Path) and path[-1] == "ca_file":
                config.authorities[value] = read_authority(value)
        except ValueError as error:
            raise SettingsError(f"{draft.place(*path)}: {error}") from None
    return config


def find_storage(settings: StoreSettings) -> Storage:
    """For the commands that need the store alone, and so none of the backends' secrets."""
    if settings.store:
        return _storage(settings.store)
    return Draft(Fleet, settings.config).check().gateway.store if settings.config else Storage()


def check_scope(settings: KeySettings) -> list[str]:
    """A scope names services. With a fleet file at hand, an alias is replaced and a mistake is caught."""
    services = Draft(Fleet, settings.config).check().services if settings.config else {}
    names = {alias: name for name, service in services.items() for alias in service.aliases if "*" not in alias}
    for model in settings.model:
        if services and model not in names and not any(name == model or fnmatchcase(name, model) for name in services):
            raise SettingsError(
                f"--model {model} is not a service of {settings.config}.{did_you_mean(model, services)}"
            )
    return [names.get(model, model) for model in settings.model]
