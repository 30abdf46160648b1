"""What all requests share, and how a new config takes its place."""

import asyncio
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from tokenmill.errors import SettingsError, UnavailableError
from tokenmill.gateway.call import GatewayCall
from tokenmill.gateway.config import AT_START, GatewayConfig
from tokenmill.gateway.identity.authenticator import Authenticator
from tokenmill.gateway.identity.oidc import Issuer
from tokenmill.gateway.identity.policy import PolicyService
from tokenmill.gateway.observe.metrics import GatewayMetrics
from tokenmill.gateway.observe.samples import CanarySamples
from tokenmill.gateway.observe.spans import Spans
from tokenmill.gateway.quota.billing import Billing
from tokenmill.gateway.quota.ledger import Ledger
from tokenmill.gateway.quota.limits import CallerLimits
from tokenmill.gateway.quota.rates import LocalRates, Rates, SharedRates, SharedStore
from tokenmill.gateway.response_peers import ResponsePeers
from tokenmill.gateway.routing.budget import RetryBudget
from tokenmill.gateway.routing.members import Membership
from tokenmill.gateway.routing.replica import Replica
from tokenmill.gateway.routing.table import RoutingTable
from tokenmill.gateway.store import open_store
from tokenmill.gateway.store.threads import StoreThreads
from tokenmill.net.loopback import is_loopback
from tokenmill.net.shell import OpenRequests
from tokenmill.protocol.response_store import ResponseStore
from tokenmill.telemetry.access_log import AccessLog


class AppState:
    def __init__(self, config: GatewayConfig) -> None:
        settings = config.fleet.gateway
        self.settings = settings
        self.created = int(time.time())
        self.is_loopback = is_loopback(settings.host)
        threads = StoreThreads(open_store(settings.store, fleet=config.fleet_name))
        self.threads = threads
        self.authenticator = Authenticator(threads, self.is_loopback)
        self.policy: PolicyService | None = None
        self.table = RoutingTable()
        self.budget = RetryBudget()
        self.members = Membership(self._rebuild_routes)
        self.metrics = GatewayMetrics(self.table, self.members, threads)
        self.ledger = Ledger(threads, self.metrics.usage_lost.inc)
        rates: Rates
        if settings.store.valkey:
            rates = SharedRates(threads, cast(SharedStore, threads.store))
        else:
            rates = LocalRates()
        self.limits = CallerLimits(rates, self.ledger)
        self.billing = Billing(self.ledger, self.limits)
        self.spans: Spans | None = None
        if settings.otlp_traces_endpoint:
            self.spans = Spans(settings.otlp_traces_endpoint)
        self.access_log: AccessLog | None = None
        if settings.access_log:
            self.access_log = AccessLog(settings.access_log, self.metrics.log_lost.inc)
        self.samples: CanarySamples | None = None
        """Kept only for a control plane."""
        self.translation_thread = ThreadPoolExecutor(1, "translation")
        self.recent: OrderedDict[tuple[str, str], tuple[Replica, str]] = OrderedDict()
        """By caller and id, the replica of ours that can explain a request, and the id that it knows."""
        self.responses = ResponseStore(0, settings.responses.ttl)
        self.responses.sweep_periodically()
        self.response_peers: ResponsePeers | None = None
        if settings.store.valkey:
            # It needs the valkey extra.
            from tokenmill.gateway.store.valkey_channels import Channels

            self.response_peers = ResponsePeers(self.responses, Channels(settings.store, config.fleet_name))
        self.deadlines: set[asyncio.Timeout] = set()
        """One for each request that is being answered."""
        self.open_requests = OpenRequests()
        self.held_bytes = 0
        self.is_ready = False

    async def apply(self, config: GatewayConfig) -> None:
        settings = config.fleet.gateway
        identity = config.fleet.gateway.identity
        changed = [name for name in AT_START if getattr(settings, name) != getattr(self.settings, name)]
        if changed:
            raise SettingsError(f"gateway.{changed[0]} can change only with a restart.")
        if config.fleet_name != self.threads.store.fleet:
            raise SettingsError("The fleet's name can change only with a restart, and its keys stay with the old one.")
        issuer = self.authenticator.issuer
        self.policy = None
        oidc = identity.oidc
        if oidc:
            parts = oidc, config.secrets.get(oidc.client_secret), config.authorities.get(oidc.ca_file)
            # One that has not changed keeps its keys.
            if not issuer or parts != (issuer.settings, issuer.secret, issuer.authority):
                issuer = Issuer(*parts)
        policy = identity.policy
        if policy:
            self.policy = PolicyService(
                policy, config.secrets.get(policy.api_key), config.authorities.get(policy.ca_file)
            )
        self.authenticator.set_local_names(settings)
        self.authenticator.configure(identity, issuer if oidc else None, config.secrets.get(identity.metrics_key))
        self.settings = settings
        stored = settings.responses
        self.responses.configure(stored.max_bytes if stored.store else 0, stored.ttl)
        self.limits.allowances = config.fleet.allowances()
        await self.members.apply(config)

    def hold(self, call: GatewayCall, size: int) -> None:
        """Sets the bytes that a request holds. One that is alone may exceed the limit, or it could never pass."""
        held_by_others = self.held_bytes - call.held_bytes
        if size > call.held_bytes and held_by_others and held_by_others + size > self.settings.max_held_bytes:
            reason = "Open requests hold all the memory that is set aside for them (gateway.max_held_bytes)."
            raise UnavailableError(reason, "queue_full")
        self.held_bytes = held_by_others + size
        call.held_bytes = size

    def hold_reply(self, call: GatewayCall, size: int) -> None:
        """A reply whose work is done is never refused, but it leaves less room for new requests."""
        self.held_bytes += size
        call.held_bytes += size

    def _rebuild_routes(self) -> None:
        self.table.rebuild(self.members.config.fleet, self.members.replicas)
        self.metrics.expect(self.table.routes)
        if self.samples:
            self.samples.keep(self.members.config.fleet.deployments)

    async def close(self) -> None:
        self.members.close()
        await self.ledger.close()
        if self.response_peers:
            await self.response_peers.close()
        self.threads.close()
        self.translation_thread.shutdown(wait=False, cancel_futures=True)
        if self.spans:
            self.spans.tracing.close()
        if self.access_log:
            self.access_log.close()
