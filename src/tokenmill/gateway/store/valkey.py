"""A store that several gateways share. Each change is one script or transaction, on the server's own clock."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import valkey
from yarl import URL

from tokenmill.gateway.store.base import (
    ABANDONED_SECONDS,
    DAY,
    DEFAULT_FLEET,
    GATEWAY_LOST,
    SPEND_DAYS,
    DailySpend,
    Key,
    Spend,
    Store,
    StoreError,
    UsageRecord,
    spend_of,
)
from tokenmill.gateway.store.marker import KeyMarker
from tokenmill.settings.fleet import Storage
from tokenmill.settings.references import Secret

VERSION = 2
LEASE_SECONDS = 30
_PREFIX = "tokenmill:"
_TIMEOUT_SECONDS = 2
_PAGE_SIZE = 200

_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"
# As quota/rates.py, where a bucket is the time at which it will be full again.
_BUCKETS = """
local function owed(name) return math.max(0, (tonumber(redis.call('HGET', KEYS[1], name)) or 0) - now) end
local function charge(name, amount, per_minute)
  if per_minute == 0 then return end
  local seconds = math.max(0, owed(name) + 60 * amount / per_minute)
  redis.call('HSET', KEYS[1], name, string.format('%.6f', now + seconds))
  redis.call('EXPIRE', KEYS[1], math.ceil(math.max(owed('requests'), owed('tokens'))) + 1)
end
"""
_ADMIT = f"""{_NOW}{_BUCKETS}
local requests, tokens, concurrency = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
if requests > 0 and owed('requests') + 60 / requests > 60.001 then
  return {{'requests_per_minute', tostring(owed('requests') + 60 / requests - 60)}}
end
if tokens > 0 and owed('tokens') >= 60 then return {{'tokens_per_minute', tostring(owed('tokens') - 60)}} end
if concurrency > 0 then
  redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
  if redis.call('ZCARD', KEYS[2]) >= concurrency then return {{'concurrency', '1'}} end
  redis.call('ZADD', KEYS[2], now + {LEASE_SECONDS}, ARGV[5])
  redis.call('EXPIRE', KEYS[2], {LEASE_SECONDS})
end
charge('requests', 1, requests)
charge('tokens', tonumber(ARGV[4]), tokens)
return nil
"""
_SETTLE = f"""{_NOW}{_BUCKETS}
charge('tokens', tonumber(ARGV[2]), tonumber(ARGV[1]))
redis.call('ZREM', KEYS[2], ARGV[3])
"""
_RENEW = f"""{_NOW}
for index, key in ipairs(KEYS) do
  redis.call('ZADD', key, 'XX', now + {LEASE_SECONDS}, ARGV[index])
  redis.call('EXPIRE', key, {LEASE_SECONDS})
end
"""
_ADD_USAGE = f"""
if redis.call('GET', KEYS[1]) == ARGV[1] then return end
redis.call('SET', KEYS[1], ARGV[1], 'EX', {DAY})
if ARGV[2] ~= '[]' then redis.call('XADD', KEYS[2], '*', 'records', ARGV[2]) end
for name, record in pairs(cjson.decode(ARGV[3])) do redis.call('HSET', KEYS[3], name, record) end
for _, name in ipairs(cjson.decode(ARGV[4])) do redis.call('HDEL', KEYS[3], name) end
for index = 4, #KEYS do
  redis.call('HINCRBY', KEYS[index], 'tokens', ARGV[2 * index - 3])
  redis.call('HINCRBYFLOAT', KEYS[index], 'cost', ARGV[2 * index - 2])
  redis.call('EXPIRE', KEYS[index], {SPEND_DAYS * DAY})
end
"""
_RAISE_SPEND = f"""
for index, field in ipairs({{'tokens', 'cost'}}) do
  if tonumber(ARGV[index]) >= (tonumber(redis.call('HGET', KEYS[1], field)) or 0) then
    redis.call('HSET', KEYS[1], field, ARGV[index])
  end
end
redis.call('EXPIRE', KEYS[1], {SPEND_DAYS * DAY})
"""
_SCRIPTS = (_ADMIT, _SETTLE, _RENEW, _ADD_USAGE, _RAISE_SPEND)


def _scoped(fleet: str | None, name: str) -> str:
    """Version 1 had no fleets, and what it wrote keeps its names."""
    if fleet is None:
        return name
    return f"fleet:{fleet}:{name}"


def _checkpoint_name(record: UsageRecord) -> str:
    return f"{record.time!r} {record.request_id}"


class _Password(valkey.CredentialProvider):
    """Read for each new connection, so that it can be rotated."""

    def __init__(self, user: str | None, secret: Secret) -> None:
        self._user = user
        self._secret = secret

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        try:
            if self._user:
                return (self._user, self._secret.read())
            return (self._secret.read(),)
        except ValueError as error:
            raise valkey.AuthenticationError(f"its password: {error}") from None


def database_of(url: URL) -> int:
    return int(url.path.strip("/") or 0)


def connection_options(storage: Storage) -> tuple[str, dict[str, Any]]:
    """The URL and the keywords for a client's `from_url`."""
    url = URL(storage.valkey or "")
    options: dict[str, Any] = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
    if url.scheme in ("valkeys", "rediss"):
        options |= {"ssl_check_hostname": True, "ssl_ca_certs": storage.ca_file and str(storage.ca_file)}
    if storage.password:
        options["credential_provider"] = _Password(url.user, storage.password)
        url = url.with_user(None)
    return str(url), options


@contextlib.contextmanager
def failures_of(store_name: str) -> Iterator[None]:
    """Raises them as StoreError."""
    try:
        yield
    except (valkey.ValkeyError, OSError, msgspec.DecodeError) as error:
        raise StoreError(f"The store {store_name} failed: {str(error).rstrip('.')}.") from None


class ValkeyStore(Store):
    def __init__(self, storage: Storage, fleet: str = DEFAULT_FLEET) -> None:
        self.name = storage.valkey or ""
        url = URL(storage.valkey or "")
        self.fleet = fleet
        self.marker = KeyMarker(f"valkey://{url.host_subcomponent}:{url.port or 6379}/{url.path.strip('/') or 0}")
        address, options = connection_options(storage)
        self._client: Any = valkey.Valkey.from_url(address, **options)
        self._scripts = {text: self._client.register_script(text) for text in _SCRIPTS}
        with self._using() as client:
            found = client.get(f"{_PREFIX}version")
            if found in (None, b"1"):
                # Nothing has to move. The new number keeps out a release that would take any fleet's key.
                client.set(f"{_PREFIX}version", VERSION)
            elif found != b"%d" % VERSION:
                raise StoreError(
                    f"{self.name} is of version {found.decode('latin-1'):.20}; this Tokenmill reads {VERSION}."
                )

    @contextlib.contextmanager
    def _using(self) -> Iterator[Any]:
        with failures_of(self.name):
            yield self._client

    def _run(self, script: str, names: Sequence[str], *values: bytes | str | int) -> Any:
        with self._using():
            return self._scripts[script]([_PREFIX + name for name in names], values)

    def _own(self, name: str) -> str:
        return _scoped(self.fleet, name)

    def close(self) -> None:
        self._client.close()

    def add_fleet(self, fleet: str) -> None:
        with self._using() as client:
            client.sadd(f"{_PREFIX}fleets", fleet)

    def fleets(self) -> list[str]:
        with self._using() as client:
            return sorted(name.decode() for name in client.smembers(f"{_PREFIX}fleets"))

    def add_key(self, key: Key) -> None:
        with self._using() as client:
            steps = client.pipeline()
            expires_at = None if key.kind == "key" else int((key.expires or 0) + DAY)
            steps.set(f"{_PREFIX}key:{key.id}", msgspec.json.encode(key), exat=expires_at)
            if key.kind == "key":
                steps.zadd(f"{_PREFIX}keys", {key.id: key.created})
            steps.execute()

    def find_key(self, key_id: str) -> Key | None:
        with self._using() as client:
            data = client.get(f"{_PREFIX}key:{key_id}")
            if not data:
                return None
            return msgspec.json.decode(data, type=Key)

    def revoke_key(self, key_id: str, now: float) -> None:
        key = self.find_key(key_id)
        if key and not key.revoked:
            revoked = msgspec.json.encode(msgspec.structs.replace(key, revoked=now))
            with self._using() as client:
                client.set(f"{_PREFIX}key:{key_id}", revoked, xx=True, keepttl=True)

    def all_keys(self) -> list[Key]:
        with self._using() as client:
            return list(filter(None, (self.find_key(each.decode()) for each in client.zrange(f"{_PREFIX}keys", 0, -1))))

    def has_keys(self) -> bool:
        with self._using() as client:
            return bool(client.exists(f"{_PREFIX}keys"))

    def add_usage(self, batch: str, records: Sequence[UsageRecord], replaced: Sequence[UsageRecord] = ()) -> None:
        totals = spend_of(records, replaced)
        writer = batch.partition("/")[0]
        names = [f"batch:{writer}", "usage", "checkpoints", *(f"spend:{day}:{caller}" for caller, day in totals)]
        names = [self._own(name) for name in names]
        amounts = [amount for spend in totals.values() for amount in (spend.tokens, f"{spend.cost:.12f}")]
        # A stream's entries cannot change, so checkpoints are kept in a hash.
        encode = msgspec.json.encode
        ended = [each for each in records if each.outcome != GATEWAY_LOST]
        added = {_checkpoint_name(each): encode(each).decode() for each in records if each.outcome == GATEWAY_LOST}
        removed = [_checkpoint_name(each) for each in replaced]
        self._run(_ADD_USAGE, names, batch, encode(ended), encode(added), encode(removed), *amounts)

    def _checkpoints(self, fleet: str | None) -> list[UsageRecord]:
        with self._using() as client:
            # A scan may give an entry twice.
            found = dict(client.hscan_iter(_PREFIX + _scoped(fleet, "checkpoints"), count=_PAGE_SIZE))
            return [msgspec.json.decode(each, type=UsageRecord) for each in found.values()]

    def _records(self, fleet: str | None, written_since: float) -> Iterator[UsageRecord]:
        start = str(max(0, int(1000 * written_since)))
        with self._using() as client:
            while entries := client.xrange(_PREFIX + _scoped(fleet, "usage"), start, count=_PAGE_SIZE):
                start = f"({entries[-1][0].decode()}"
                for _, fields in entries:
                    yield from msgspec.json.decode(fields[b"records"], type=list[UsageRecord])

    def usage(self, since: float, until: float) -> Iterator[UsageRecord]:
        abandoned_before = min(until, time.time() - ABANDONED_SECONDS)
        for fleet in (None, self.fleet):
            # A batch is written after its records' times, unless the clocks differ.
            yield from (record for record in self._records(fleet, since - 3600) if since <= record.time < until)
        yield from (record for record in self._checkpoints(self.fleet) if since <= record.time < abandoned_before)

    def spend(self, caller: str, first_day: int) -> dict[int, Spend]:
        places = [(fleet, day) for fleet in (None, self.fleet) for day in range(first_day, first_day + 31)]
        with self._using() as client:
            steps = client.pipeline(transaction=False)
            for fleet, day in places:
                steps.hmget(_PREFIX + _scoped(fleet, f"spend:{day}:{caller}"), "tokens", "cost")
            found = steps.execute()
        days: dict[int, Spend] = {}
        for (_, day), (tokens, cost) in zip(places, found, strict=True):
            if tokens:
                days[day] = days.get(day, Spend()).plus(int(tokens), float(cost))
        return days

    def prune(self, now: float, retention: float) -> None:
        oldest_id = max(0, int(1000 * (now - retention)))
        with self._using() as client:
            for fleet in (None, self.fleet):
                client.xtrim(_PREFIX + _scoped(fleet, "usage"), minid=oldest_id, approximate=False)
            for record in self._checkpoints(self.fleet):
                if record.time < now - retention:
                    client.hdel(_PREFIX + self._own("checkpoints"), _checkpoint_name(record))

    def export_usage(self) -> Iterator[tuple[str | None, UsageRecord]]:
        for fleet in (None, *self.fleets()):
            # In this order, a request that ends meanwhile cannot count twice.
            yield from ((fleet, record) for record in self._records(fleet, written_since=0))
            yield from ((fleet, record) for record in self._checkpoints(fleet))

    def import_usage(self, fleet: str | None, records: Sequence[UsageRecord]) -> None:
        with self._using() as client:
            client.xadd(_PREFIX + _scoped(fleet, "usage"), {"records": msgspec.json.encode(records)})

    def export_spend(self) -> list[DailySpend]:
        totals = []
        with self._using() as client:
            for fleet in (None, *self.fleets()):
                prefix = _PREFIX + _scoped(fleet, "spend:")
                for name in set(client.scan_iter(f"{prefix}*", count=_PAGE_SIZE)):
                    day, _, caller = name.decode().removeprefix(prefix).partition(":")
                    tokens, cost = client.hmget(name, "tokens", "cost")
                    if tokens:
                        totals.append(
                            DailySpend(fleet=fleet, caller=caller, day=int(day), tokens=int(tokens), cost=float(cost))
                        )
        return totals

    def import_spend(self, totals: Sequence[DailySpend]) -> None:
        for total in totals:
            name = _scoped(total.fleet, f"spend:{total.day}:{total.caller}")
            self._run(_RAISE_SPEND, [name], total.tokens, f"{total.cost:.12f}")

    def _rate_names(self, caller: str) -> list[str]:
        return [self._own(f"rates:{caller}"), self._own(f"open:{caller}")]

    def admit(self, caller: str, limits: Sequence[int], tokens: int, lease: str) -> tuple[str, float] | None:
        """`limits` are on requests, tokens and concurrency, and 0 for none. Returns the one reached, and the wait."""
        reached = self._run(_ADMIT, self._rate_names(caller), *limits, tokens, lease)
        if not reached:
            return None
        return (reached[0].decode(), float(reached[1]))

    def settle(self, caller: str, tokens_per_minute: int, more_tokens: int, lease: str) -> None:
        self._run(_SETTLE, self._rate_names(caller), tokens_per_minute, more_tokens, lease)

    def renew(self, leases: dict[str, str]) -> None:
        """Each with its caller. Those of a gateway that has died run out."""
        self._run(_RENEW, [self._own(f"open:{caller}") for caller in leases.values()], *leases)
