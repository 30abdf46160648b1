"""Finds out who a request is from, or refuses it."""

import hmac
import logging
import time

from aiohttp import web

from tokenmill.errors import InvalidRequestError, UnavailableError
from tokenmill.gateway.briefly import Briefly
from tokenmill.gateway.identity import keys
from tokenmill.gateway.identity.caller import ANONYMOUS, Caller, refused
from tokenmill.gateway.identity.oidc import Issuer
from tokenmill.gateway.store.base import Key
from tokenmill.gateway.store.threads import StoreThreads
from tokenmill.net.incoming import credentials
from tokenmill.settings.fleet import Identity

log = logging.getLogger(__name__)

COOKIE = "tokenmill_login"
_WRONG = "The credential is not valid."


class Door:
    def __init__(self, threads: StoreThreads, is_loopback: bool) -> None:
        self.issuer: Issuer | None = None
        self._threads, self._is_loopback = threads, is_loopback
        self._keys = Briefly(self._find, keys.TRUSTED_SECONDS)
        self._any_key = Briefly(lambda _: threads.ask(threads.store.has_keys), keys.TRUSTED_SECONDS)
        self._required: bool | None = None
        self._metrics_key: str | None = None
        self._has_had_keys = self._open_metrics = False

    def configure(self, identity: Identity, issuer: Issuer | None, metrics_key: str | None) -> None:
        self._metrics_key = metrics_key and keys.digest(metrics_key)
        self.issuer, self._required = issuer, identity.required
        if identity.required is None and (issuer or not self._is_loopback):
            self._required = True
        self._open_metrics = self._is_loopback if identity.open_metrics is None else identity.open_metrics

    async def is_locked(self) -> bool:
        """Once it has been, it stays so, whatever becomes of the store."""
        if self._required is not None:
            return self._required
        if not self._has_had_keys:
            has_keys = await self._any_key.get("")
            # Of several who waited for that, only the first says so.
            if has_keys and not self._has_had_keys:
                self._has_had_keys = True
                log.info("Requests need a key, since %s has one.", self._threads.store.name)
        return self._has_had_keys

    async def can_identify(self) -> bool:
        try:
            if self._required is not False:
                await self._any_key.get("")
        except UnavailableError:
            return False
        return True

    def shows_metrics(self, request: web.BaseRequest) -> bool:
        """Without asking who the caller is, so that they can tell of a store that is down."""
        given = (keys.digest(text) for text in credentials(request) if text.isascii())
        return self._open_metrics or any(hmac.compare_digest(each, self._metrics_key or "") for each in given)

    async def identify(self, request: web.BaseRequest, is_own_page: bool) -> Caller:
        if not await self.is_locked():
            return ANONYMOUS
        # A browser sends its cookie on other sites' behalf too.
        cookie = request.cookies.get(COOKIE) if is_own_page and "Cookie" in request.headers else None
        faults = []
        for text in credentials(request) or ([cookie] if cookie else []):
            try:
                return await self._check(text)
            except InvalidRequestError as error:
                faults.append(error.reason)
        missing = "A credential is needed. Send it as `Authorization: Bearer KEY` or `X-Api-Key: KEY`."
        raise refused(max(faults, key=lambda reason: reason != _WRONG, default=missing))

    async def _find(self, key_id: str) -> tuple[Key, Caller] | None:
        key = await self._threads.ask(self._threads.store.find_key, key_id)
        return (key, Caller(key.caller, key.tenant, key.id, key.models)) if key else None

    async def _check(self, text: str) -> Caller:
        if not (key_id := keys.id_of(text)):
            if self.issuer and text.count(".") == 2 and text.isascii():
                return await self.issuer.caller(text)
            raise refused(_WRONG)
        found = await self._keys.get(key_id)
        if not found or not hmac.compare_digest(found[0].digest, keys.digest(text)):
            raise refused(_WRONG)
        key, caller = found
        if key.revoked:
            raise refused("The key has been revoked.")
        if key.expires is not None and key.expires <= time.time():
            raise refused("The key has expired.")
        if key.kind == "login" and not (self.issuer and self.issuer.settings.client_id):
            raise refused(_WRONG)
        return caller

    async def end_login(self, text: str) -> None:
        if (key_id := keys.id_of(text)) and (found := await self._keys.get(key_id)) and found[0].kind == "login":
            await self._check(text)
            await self._threads.ask(self._threads.store.revoke_key, key_id, time.time())
            self._keys.forget(key_id)
