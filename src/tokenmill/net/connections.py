"""Looks after connections that never get as far as a request."""

import asyncio
import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError

_FEW = 64


def http_logger() -> logging.Logger:
    """For aiohttp, which would log each malformed request with its text, and that may hold a key."""
    logger = logging.getLogger(__name__)
    logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
    return logger


class Silent:
    """aiohttp waits for ever for a connection's first request."""

    def __init__(self) -> None:
        self._heard: set[web.RequestHandler] = set()
        self._most = _FEW

    def heard(self, request: web.BaseRequest) -> None:
        self._heard.add(request.protocol)
        if len(self._heard) > self._most:
            self._forget_closed()

    def _forget_closed(self) -> None:
        self._heard = {each for each in self._heard if each.transport}
        self._most = _FEW + 2 * len(self._heard)

    async def sweep(self, server: web.Server, patience: float) -> None:
        """Closes each connection that has sent no whole head after one to two times `patience`."""
        while True:
            earlier = server.connections
            await asyncio.sleep(patience)
            for connection in earlier:
                if connection not in self._heard:
                    connection.force_close()
            self._forget_closed()
