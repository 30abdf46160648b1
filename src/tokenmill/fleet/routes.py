"""The gateway's config: the fleet file, with each version's replicas as a deployment of its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenmill.fleet.folder import Folder, as_written
from tokenmill.fleet.rollout import WHOLE
from tokenmill.fleet.state import LISTED, MAIN, Deployed, State, Version, pool_name
from tokenmill.gateway.config import parts_of
from tokenmill.settings.fleet import Deployment, Fleet, Service
from tokenmill.settings.references import Secret

Json = dict[str, Any]

_HOLD_SECONDS = 60
_GATEWAYS_OWN = {"apis", "max_in_flight", "prices", "hold"}
_HAND_OFF = {"min_tokens", "max_cached", "timeout"}


def front_part(fleet: Fleet) -> Json:
    """All that the gateway takes from the file as it is."""
    written = as_written(fleet)
    external = {name: each for name, each in written["deployments"].items() if name not in fleet.managed}
    return {name: written[name] for name in ("callers", "gateway") if name in written} | {"deployments": external}


def replace_references(
    fleet: Fleet, config: Json, secret: Callable[[Secret], object], file: Callable[[Path], object] = str
) -> None:
    """Of the front part: each secret, and each file that the gateway reads."""
    for path, value in parts_of(fleet):
        is_file = isinstance(value, Path) and path[-1] in ("ca_file", "ssl_certfile", "ssl_keyfile")
        if (is_file or isinstance(value, Secret)) and not (path[0] == "deployments" and path[1] in fleet.managed):
            parent: Any = config
            for key in path[:-1]:
                parent = parent[key]
            parent[path[-1]] = secret(value) if isinstance(value, Secret) else file(Path(str(value)))


def at_gateway(declared: Deployment, runs: Deployment, name: str, role: str, prefill: str, slow: bool) -> Json:
    """One pool, but for its addresses and key. `runs` is the version's, and `slow` that a start may be waited for."""
    own: Json = {"engine": runs.runs} if runs.runs != "other" else {}
    own |= {} if runs.command else {"model": name}
    own["hold"] = f"{declared.start_timeout if slow else _HOLD_SECONDS:g}s"
    if role != MAIN:
        return own
    own |= declared.model_dump(mode="json", include=_GATEWAYS_OWN, exclude_unset=True)
    if runs.prefill:
        rules = (declared.prefill or runs.prefill).model_dump(mode="json", include=_HAND_OFF, exclude_unset=True)
        own["prefill"] = rules | {"deployment": prefill}
    return own


class Routes:
    def __init__(self, fleet: Fleet, folder: Folder) -> None:
        self._fleet, self._key = fleet, {"file": str(folder.key_file)}
        self._front = front_part(fleet)
        replace_references(fleet, self._front, lambda secret: as_written(folder.kept(secret)))
        self._managed, self._services = fleet.managed, fleet.offered

    def config(self, state: State) -> tuple[Json, set[str]]:
        """And the pools that it sends requests to."""
        addresses: dict[str, list[str]] = {}
        for replica in state.replicas.values():
            if replica.phase in LISTED:
                addresses.setdefault(replica.pool, []).append(f"http://{replica.address}")
        deployments = dict(self._front["deployments"])
        for name in self._managed:
            deployed = state.deployments[name]
            for version in deployed.versions:
                pools = {role: pool_name(name, version.number, role) for role in version.spec.forms}
                if version.number in deployed.shares or any(each in addresses for each in pools.values()):
                    for role, pool in pools.items():
                        own = self._pool(name, deployed, version, role)
                        deployments[pool] = own | {"endpoints": addresses.get(pool, []), "api_key": self._key}
        services = {name: self._service(each, state) for name, each in self._services.items()}
        routed = {pool for each in services.values() for pool, weight in each["deployments"].items() if weight}
        routed |= {f"{pool}.prefill" for pool in routed}
        return self._front | {"deployments": deployments, "services": services}, routed

    def _pool(self, name: str, deployed: Deployed, version: Version, role: str) -> Json:
        declared, prefill = self._managed[name], pool_name(name, version.number, "prefill")
        is_slow = not declared.replicas.min or bool(deployed.yielded)
        return at_gateway(declared, version.spec.declared, name, role, prefill, is_slow)

    def _service(self, service: Service, state: State) -> Json:
        weights: dict[str, int] = {}
        for name, weight in service.deployments.items():
            if name in self._managed:
                shares = state.deployments[name].shares.items()
                weights |= {pool_name(name, version): weight * share for version, share in shares}
            else:
                weights[name] = weight * WHOLE
        return as_written(service) | {"deployments": weights}
