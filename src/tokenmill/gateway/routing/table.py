"""From the model that a request names to the pools that may serve it."""

import asyncio
import contextlib
import fnmatch
import random
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from urllib.parse import quote

from tokenmill.errors import InvalidRequestError, UnavailableError
from tokenmill.gateway.identity.caller import Caller
from tokenmill.gateway.routing.affinity import MAX_INDEX_KEYS, PrefixHashes
from tokenmill.gateway.routing.pool import ReplicaPool
from tokenmill.gateway.routing.replica import Replica
from tokenmill.protocol.request import served_name
from tokenmill.settings.fleet import Fleet, Targets
from tokenmill.settings.tasks import Task

PoolKey = tuple[str, str | None]
"""A deployment and, unless the config declares services, a model."""
PoolMembers = dict[PoolKey, list[Replica]]
ServiceWeights = dict[str, dict[PoolKey, int]]

_MAX_LISTED_NAMES = 10
# A replica's return to health changes no route, so those who are held also look this often.
_HOLD_POLL_SECONDS = 0.25


@dataclass(eq=False)
class Route:
    """A service."""

    name: str
    weights: dict[ReplicaPool, int] = field(default_factory=dict)
    targets: Targets = field(default_factory=Targets)
    fallbacks: list["Route"] = field(default_factory=list)
    turns: OrderedDict[int, ReplicaPool] = field(default_factory=OrderedDict)
    """The version that answered each recent prompt, so that a conversation keeps its own."""

    def __post_init__(self) -> None:
        self.header = quote(self.name, safe="/:@+")

    @property
    def replicas(self) -> list[Replica]:
        return [replica for pool in self.weights for replica in pool.replicas]

    @property
    def context(self) -> int | None:
        listed = [
            (each.models or {}).get(pool.model_at(each, self.name)) for pool in self.weights for each in pool.replicas
        ]
        return min(filter(None, listed), default=None)

    @property
    def task(self) -> Task | None:
        found = (each.task_of(pool.model_at(each, self.name)) for pool in self.weights for each in pool.replicas)
        return next(filter(None, found), None)

    @property
    def simulated(self) -> bool:
        """Whether any of its replicas makes up its answers."""
        return any(
            pool.model_at(each, self.name) in each.simulated_models for pool in self.weights for each in pool.replicas
        )

    @property
    def has_random_weights(self) -> bool:
        """Whether any of its replicas has."""
        return any(
            pool.model_at(each, self.name) in each.random_models for pool in self.weights for each in pool.replicas
        )

    def pools(self, prefix_hashes: Callable[[], PrefixHashes]) -> list[ReplicaPool]:
        """In the order to try them."""
        if len(self.weights) == 1:
            return list(self.weights)
        # Sorting by these draws puts each pool first in proportion to its weight, among whichever are healthy.
        order = sorted(self.weights, key=lambda pool: random.expovariate(self.weights[pool]))
        own = None
        if self.turns:
            own = self.turns.get(prefix_hashes().previous or 0)
        return sorted(order, key=lambda pool: (pool is not own, not pool.has_room))

    def remember(self, prefix_hashes: Callable[[], PrefixHashes], pool: ReplicaPool) -> None:
        if len(self.weights) > 1:
            self.turns[prefix_hashes().whole] = pool
            self.turns.move_to_end(prefix_hashes().whole)
            if len(self.turns) > MAX_INDEX_KEYS:
                self.turns.popitem(last=False)


def _declared_services(fleet: Fleet, replicas: list[Replica]) -> tuple[PoolMembers, ServiceWeights]:
    members: PoolMembers = {}
    for replica in replicas:
        members.setdefault((replica.deployment, None), []).append(replica)
    services: ServiceWeights = {}
    for name, service in fleet.services.items():
        services[name] = {(deployment, None): weight for deployment, weight in service.deployments.items() if weight}
    return members, services


def _listed_services(
    fleet: Fleet, replicas: list[Replica], prefill_deployments: Container[str]
) -> tuple[PoolMembers, ServiceWeights]:
    """For a config that declares none: each model is a service, whose pools are weighted by their replicas."""
    members: PoolMembers = {}
    services: ServiceWeights = {}
    for replica in replicas:
        models = list(replica.models or ())
        if replica.settings.model:
            models = [replica.settings.model]
        for model in models:
            key = (replica.deployment, model)
            members.setdefault(key, []).append(replica)
            services.setdefault(model, {})[key] = len(members[key])
    # One that holds requests is served even while it has no replica.
    for name, deployment in fleet.deployments.items():
        if deployment.hold and deployment.model and name not in prefill_deployments:
            services.setdefault(deployment.model, {}).setdefault((name, deployment.model), 1)
    return members, services


class RoutingTable:
    def __init__(self) -> None:
        self.routes: dict[str, Route] = {}
        self.names: dict[str, Route] = {}
        """Aliases too."""
        self.pools: dict[PoolKey, ReplicaPool] = {}
        self._patterns: list[tuple[re.Pattern[str], Route]] = []
        self._unlisted: list[Replica] = []
        self.arrivals: Counter[str] = Counter()
        self.held: Counter[str] = Counter()
        """By deployment, like `arrivals`."""
        self._rebuilt = asyncio.Event()

    def queued(self) -> dict[str, int]:
        """By deployment: requests that wait for room, or for any replica."""
        sizes = {pool.deployment: self.held[pool.deployment] for pool in self.pools.values()}
        for pool in self.pools.values():
            sizes[pool.deployment] += len(pool.waiting)
        return sizes

    async def hold(self, deployment: str) -> None:
        """Waits until there may be a replica."""
        self.held[deployment] += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_POLL_SECONDS):
                    await self._rebuilt.wait()
        finally:
            self.held[deployment] -= 1

    def rebuild(self, fleet: Fleet, replicas: list[Replica]) -> None:
        """Pools and routes that stay keep their queues and their conversations."""
        for replica in replicas:
            replica.requested_model = None
        prefill_names = {
            name: each.prefill.deployment or "" for name, each in fleet.deployments.items() if each.prefill
        }
        prefill_pools = {name: ReplicaPool(name, None) for name in prefill_names.values()}
        for name, pool in prefill_pools.items():
            pool.set_replicas([replica for replica in replicas if replica.deployment == name])

        if fleet.services:
            members, services = _declared_services(fleet, replicas)
            self._unlisted = []
        else:
            # Unless a service names them, those that prefill for others get no requests of their own.
            replicas = [replica for replica in replicas if replica.deployment not in prefill_pools]
            members, services = _listed_services(fleet, replicas, prefill_pools)
            self._unlisted = [replica for replica in replicas if not replica.settings.model and not replica.models]

        keys = {key for weights in services.values() for key in weights}
        old_pools = self.pools
        self.pools = {key: old_pools.get(key) or ReplicaPool(*key) for key in keys}
        for key, pool in self.pools.items():
            pool.set_replicas(members.get(key, []))
            pool.hold = fleet.deployments[pool.deployment].hold
            pool.prefill = prefill_pools.get(prefill_names.get(pool.deployment, ""))
        for key in old_pools.keys() - keys:
            old_pools[key].retire()

        self.routes = {name: self.routes.get(name) or Route(name) for name in services}
        for name, route in self.routes.items():
            route.weights = {self.pools[key]: weight for key, weight in services[name].items()}
            route.targets = Targets()
            route.fallbacks = []
        self._add_services(fleet)
        self.arrivals = Counter({name: self.arrivals[name] for name in fleet.deployments})
        # Drops the zeros.
        self.held = +self.held
        self._rebuilt.set()
        self._rebuilt = asyncio.Event()

    def _add_services(self, fleet: Fleet) -> None:
        self.names = dict(self.routes)
        self._patterns = []
        for name, service in fleet.services.items():
            route = self.routes[name]
            chain = [name]
            for each in chain:
                chain += [other for other in dict.fromkeys(fleet.services[each].fallback) if other not in chain]
            route.targets = service.targets
            route.fallbacks = [self.routes[each] for each in chain[1:]]
            for alias in service.aliases:
                if "*" in alias:
                    self._patterns.append((re.compile(fnmatch.translate(re.sub(r"([[?])", r"[\1]", alias))), route))
                else:
                    self.names[alias] = route
            for pool in route.weights:
                for replica in pool.replicas:
                    replica.requested_model = pool.model_at(replica, name)

    def visible(self, caller: Caller) -> dict[str, Route]:
        return {name: route for name, route in self.names.items() if caller.may_use(route.name)}

    def _match_alias(self, model: str) -> Route | None:
        return next((route for pattern, route in self._patterns if pattern.match(model)), None)

    def find(self, model: str | None, caller: Caller) -> Route:
        if model is None:
            own = list(dict.fromkeys(self.visible(caller).values()))
            if len(own) == 1:
                return own[0]
        else:
            route = self.names.get(served_name(model, self.names)) or self._match_alias(model)
            if route and caller.may_use(route.name):
                return route
            if route:
                raise InvalidRequestError(f"this key may not use {route.name}", "model", "permission_denied")
        names = list(self.visible(caller))
        if self._unlisted and (model or not names):
            waits = self._unlisted[0]
            reason = (
                f"No backend has that model, but {waits.name} has not listed its own: {waits.fault or 'it has none'}."
            )
            raise UnavailableError(reason, "no_replica")
        choice = ", ".join(names[:_MAX_LISTED_NAMES]) or "one that this key may use"
        if len(names) > _MAX_LISTED_NAMES:
            choice += ", ..."
        if model is None:
            raise InvalidRequestError(f"is required; use {choice}", "model")
        raise InvalidRequestError(f"{model[:200]!r} is not served here; use {choice}", "model", "model_not_found")
