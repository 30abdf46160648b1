"""A proxy that gives each request to the next backend in turn, to compare routing with."""

import argparse
import itertools

import aiohttp
import uvloop
from aiohttp import web


async def make_app(backends: list[str]) -> web.Application:
    turns = itertools.cycle(backends)
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())

    async def relay(request: web.Request) -> web.StreamResponse:
        url = (next(turns) if "completions" in request.path else backends[0]) + request.path
        async with session.request(request.method, url, data=await request.read()) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
        return response

    app = web.Application(client_max_size=64 << 20)
    app.router.add_route("*", "/{path:.*}", relay)
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", action="append", required=True)
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    options = {"loop": uvloop.new_event_loop(), "handler_cancellation": True, "access_log": None}
    web.run_app(make_app(arguments.backend), host="127.0.0.1", port=arguments.port, **options)
