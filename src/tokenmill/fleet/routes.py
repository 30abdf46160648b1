"""The gateway's config: the fleet file, with each version's replicas as a deployment of its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenmill.fleet.folder import FleetFolder, as_written
from tokenmill.fleet.rollout import TOTAL_WEIGHT
from tokenmill.fleet.state import LISTED, MAIN, DeploymentState, FleetState, Version, pool_name
from tokenmill.gateway.config import parts_of
from tokenmill.settings.fleet import Deployment, Fleet, Service
from tokenmill.settings.references import Secret
from tokenmill.settings.units import format_seconds

Json = dict[str, Any]

# Enough for a new version to fail, and the old one to start again.
HOLD_SECONDS = 60
_HOLD_STARTS = 3
_NO_HOLD = 0.001
_GATEWAYS_OWN = {"apis", "task", "max_in_flight", "prices", "image_tokens", "hold"}
_HAND_OFF = {"min_tokens", "max_cached", "timeout"}


def front_part(fleet: Fleet) -> Json:
    """All that the gateway takes from the file as it is."""
    written = as_written(fleet)
    external = {name: each for name, each in written["deployments"].items() if not fleet.deployments[name].is_managed}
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
            if isinstance(value, Secret):
                parent[path[-1]] = secret(value)
            else:
                parent[path[-1]] = file(Path(str(value)))


def at_gateway(declared: Deployment, runs: Deployment, name: str, role: str, prefill: str, hold: float) -> Json:
    """One pool, but for its addresses and key. `runs` is the version's, and the file's own hold wins."""
    own: Json = {}
    if runs.runs != "other":
        own["engine"] = runs.runs
    if not runs.command:
        own["model"] = name
    own["hold"] = format_seconds(hold if declared.replicas.most else _NO_HOLD)
    if role != MAIN:
        return own
    own |= declared.model_dump(mode="json", include=_GATEWAYS_OWN, exclude_unset=True)
    if runs.prefill:
        rules = (declared.prefill or runs.prefill).model_dump(mode="json", include=_HAND_OFF, exclude_unset=True)
        own["prefill"] = rules | {"deployment": prefill}
    return own


class Routes:
    def __init__(self, fleet: Fleet, folder: FleetFolder) -> None:
        self._key = {"file": str(folder.key_file)}
        self._front = front_part(fleet)
        replace_references(fleet, self._front, lambda secret: as_written(folder.kept(secret)))
        self._managed = fleet.managed
        self._services = fleet.offered
        own = fleet.gateway.timeouts
        drains = [each.drain for each in self._managed.values()]
        if "drain" in own.model_fields_set:
            self.drain = own.drain
        else:
            self.drain = max(drains, default=own.drain)
        self._front.setdefault("gateway", {}).setdefault("timeouts", {})["drain"] = format_seconds(self.drain)

    def config(self, state: FleetState) -> tuple[Json, set[str]]:
        """And the pools that it sends requests to."""
        addresses: dict[str, list[str]] = {}
        for replica in state.replicas.values():
            if replica.phase in LISTED:
                addresses.setdefault(replica.pool, []).append(f"http://{replica.address}")
        deployments = dict(self._front["deployments"])
        for name, deployed in state.deployments.items():
            for version in deployed.versions:
                pools = {role: pool_name(name, version.number, role) for role in version.spec.forms}
                if version.number in deployed.shares or any(each in addresses for each in pools.values()):
                    for role, pool in pools.items():
                        own = self._pool(name, deployed, version, role)
                        deployments[pool] = own | {"endpoints": addresses.get(pool, []), "api_key": self._key}
        services = {name: self._service(name, each, state) for name, each in self._services.items()}
        routed = {pool for each in services.values() for pool, weight in each["deployments"].items() if weight}
        routed |= {f"{pool}.prefill" for pool in routed}
        return self._front | {"deployments": deployments, "services": services}, routed

    def _pool(self, name: str, deployed: DeploymentState, version: Version, role: str) -> Json:
        declared = self._managed.get(name) or version.spec.declared
        hold: float = max(HOLD_SECONDS, round(_HOLD_STARTS * (deployed.cold_start or 0)))
        if deployed.yielded or not declared.replicas.min:
            hold = declared.start_timeout
        return at_gateway(declared, version.spec.declared, name, role, pool_name(name, version.number, "prefill"), hold)

    def _service(self, service: str, declared: Service, state: FleetState) -> Json:
        weights: dict[str, int] = {}
        for name, weight in state.services[service].items():
            if name in self._front["deployments"]:
                weights[name] = weight * TOTAL_WEIGHT
            else:
                shares = state.deployments[name].shares.items()
                weights |= {pool_name(name, version): weight * share for version, share in shares}
        return as_written(declared) | {"deployments": weights}
