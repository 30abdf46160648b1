"""A scripted endpoint on loopback, and the lab's commands as a user runs them."""

import asyncio
import json
import os
import socket
import subprocess
import threading
import time
from dataclasses import dataclass

from aiohttp import web

from support.servers import PYTHON

TOKENMILL = [PYTHON, "-P", "-m", "tokenmill"]
DONE, DROP = b"data: [DONE]\n\n", object()


def event(delta=None, finish=None, **more):
    return {"choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish}], **more}


def words_of(body):
    return " ".join(message["content"] for message in body["messages"]).split()


def usage(body, tokens, cached=None):
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"prompt_tokens": len(words_of(body)), "completion_tokens": tokens, **details}


def tokens(body, first=0.0, gap=0.0, cached=None):
    """A script: a number is a pause, a dict an event, bytes go as they are, and a function is awaited."""
    count = body.get("max_tokens") or body["max_completion_tokens"]
    steps = [step for n in range(count) for step in (gap if n else first, event({"content": " word"}))]
    return [*steps, event(finish="length", usage=usage(body, count, cached)), DONE]


def says(text):
    return [event({"content": text}), event(finish="stop"), DONE]


def refusal(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


@dataclass
class Seen:
    body: dict
    headers: dict
    arrived: float
    ended: float | None = None


class Mock:
    """`answer(body, number)` gives a script or a response. `routes` has the text or JSON of other routes."""

    def __init__(self, answer=None, routes=None, tls=None):
        self.answer = answer or (lambda body, _: tokens(body))
        self.routes = {"/v1/models": {"object": "list", "data": [{"id": "mock"}]}} | (routes or {})
        self.seen, self.open, self.peak = [], 0, 0
        self._tls, self._loop = tls, asyncio.new_event_loop()

    def __enter__(self):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        self._loop.run_until_complete(self._runner.setup())
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._loop.run_until_complete(
            web.SockSite(self._runner, self._listener, backlog=2048, ssl_context=self._tls).start()
        )
        self.url = f"http{'s' * bool(self._tls)}://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close(self):
        """A connection that is accepted just as the listener closes would else stay open, and fail a later test."""
        # asyncio drops a connection unclosed if the server closes between accepting it and making its transport.
        self._loop.remove_reader(self._listener)
        await asyncio.sleep(0)
        await self._runner.cleanup()
        # Only the loop knows of one that aiohttp has not yet been told of, or has let go of with bytes unsent.
        while (transports := self._open_transports()) or len(asyncio.all_tasks()) > 1:
            for transport in transports:
                transport.abort()
            await asyncio.sleep(0.005)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

    def _open_transports(self):
        return [each for each in list(self._loop._transports.values()) if each._sock is not None]

    async def _handle(self, request):
        self.last_headers = request.headers
        if request.path in self.routes:
            value = self.routes[request.path]
            return web.Response(text=value) if isinstance(value, str) else web.json_response(value)
        if request.path not in ("/v1/chat/completions", "/v1/messages"):
            return refusal(404, "no such route")
        seen = Seen(await request.json(), request.headers, time.monotonic())
        self.seen.append(seen)
        self.open += 1
        self.peak = max(self.peak, self.open)
        try:
            script = self.answer(seen.body, len(self.seen) - 1)
            return script if isinstance(script, web.Response) else await self._play(request, script)
        finally:
            self.open -= 1
            seen.ended = time.monotonic()

    async def _play(self, request, script):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for step in script:
            if step is DROP:
                request.transport.close()
                break
            if callable(step):
                await step()
            elif isinstance(step, int | float):
                await asyncio.sleep(step)
            else:
                try:
                    await response.write(
                        step if isinstance(step, bytes) else b"data: %s\n\n" % json.dumps(step).encode()
                    )
                except ConnectionError:
                    break
        return response


class Lab:
    """Runs commands in a folder of their own."""

    def __init__(self, folder):
        self.folder, self._runs = folder, 0

    def write(self, name, text):
        (self.folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.folder / name

    def start(self, *arguments, env=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [*TOKENMILL, *map(str, arguments)], cwd=self.folder, env=os.environ | (env or {}), **pipes
        )

    def run(self, *arguments, status=0, env=None):
        """Returns all that it printed."""
        with self.start(*arguments, env=env) as process:
            try:
                printed = "".join(process.communicate(timeout=90))
            finally:
                process.kill()
        assert "Traceback" not in printed, printed
        assert process.returncode == status, printed
        return printed

    def result(self, *arguments, **options):
        """The command's JSON, with `printed` and its own `path` added."""
        self._runs += 1
        path = self.folder / f"result-{self._runs}.json"
        printed = self.run(*arguments, "--json", path, **options)
        return json.loads(path.read_text()) | {"printed": printed, "path": path}

    def bench(self, endpoint, flags="", **options):
        return self.result("bench", endpoint.url, *flags.split(), **options)


def rows(result, kind="request"):
    with open(result["record"]) as file:  # noqa: PTH123
        return [row for row in map(json.loads, file) if row["row"] == kind]
