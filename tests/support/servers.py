"""Runs `tokenmill serve` as a user would, and talks to it over loopback."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import ollama
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

# scripts/installs.py names one that has only a single extra.
PYTHON = os.environ.get("TEST_PYTHON", sys.executable)
COMMAND = [PYTHON, "-P", "-m", "tokenmill", "serve"]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "hello"}]
INSTANT = ("--simulate", "--simulate-step-ms", 0, "--simulate-token-ms", 0)


def eventually(condition, seconds=30):
    """Waits for a state. The limit only ends a failing test, so it is generous."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.01)
    return value


def refusal(*arguments):
    """The message of a command that must fail cleanly."""
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def write_script(folder, replies):
    path = folder / "script.yaml"
    path.write_text(yaml.safe_dump({"version": 1, "replies": replies}))
    return path


class Reply:
    def __init__(self, response):
        self.status, self.headers, self.text = response.status, response.headers, response.read().decode()

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.text.split("\n") if line.startswith("data: {")]

    @property
    def content(self):
        """The first choice's text, from either API, streamed or not."""
        bodies = self.events or [self.json]
        choices = [choice for body in bodies for choice in body.get("choices", []) if choice["index"] == 0]
        return "".join(
            c["text"] if "text" in c else c.get("delta", c.get("message")).get("content", "") for c in choices
        )


class Server:
    def __init__(self, model, folder, *flags, script=None, key=None, env=None, wait=True):
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._key = key
        self._wait = wait
        if script is not None:
            flags += ("--simulate-script", write_script(self._folder, script))
        if key:
            flags += ("--api-key", key)
        self._start([*COMMAND, model, "--port", 0, "--served-model-name", "tiny", *flags], env)

    def _start(self, command, env):
        # A client that was left to the collector would warn of its socket in some other test.
        self._clients = []
        with (self._folder / "out").open("w") as out, (self._folder / "err").open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=out, stderr=err, env=os.environ | (env or {}), start_new_session=True
            )

    def __enter__(self):
        if self._wait:
            try:
                eventually(lambda: "Ready on" in self.stderr or self.process.poll() is not None, 300)
                assert self.process.poll() is None, self.stderr
            except BaseException:
                self.__exit__()
                raise
            self.url, port = re.search(r"Ready on (\S+:(\d+))", self.stderr).groups()
            self.port = int(port)
        return self

    def __exit__(self, *_):
        for client in self._clients:
            if isinstance(client, openai.OpenAI | anthropic.Anthropic | ollama.Client):
                client.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        assert "Traceback" not in self.stderr, self.stderr

    @property
    def stderr(self):
        return (self._folder / "err").read_text()

    @property
    def stdout(self):
        return (self._folder / "out").read_text()

    @property
    def engine(self):
        return eventually(psutil.Process(self.process.pid).children)[0]

    def log_line(self, request_id):
        def find():
            lines = self.stdout.split("\n")[:-1]
            return next((line for line in map(json.loads, lines) if line["request_id"] == request_id), None)

        return eventually(find)

    def sdk(self, kind=openai.OpenAI, **options):
        usual = {"base_url": f"{self.url}/v1", "api_key": self._key or "none", "max_retries": 0}
        self._clients.append(kind(**usual | options))
        return self._clients[-1]

    def anthropic(self, **options):
        return self.sdk(anthropic.Anthropic, **{"base_url": self.url} | options)

    def ollama(self, headers=None):
        key = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._clients.append(ollama.Client(self.url, headers=key | (headers or {})))
        return self._clients[-1]

    def open(self, path, body=None, headers=None, method=None):
        """Sends a request, and leaves its reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = ({"Authorization": f"Bearer {self._key}"} if self._key else {}) if headers is None else headers
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def request(self, path, body=None, headers=None, method=None):
        return finish(self.open(path, body, headers, method))

    def complete(self, prompt, **fields):
        return self.request(COMPLETIONS, {"prompt": prompt, **fields})

    def chat(self, content, **fields):
        return self.request(CHAT, {"messages": [{"role": "user", "content": content}], **fields})

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        [value] = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value

    def load(self):
        return tuple(self.metric(f"vllm:{n}") for n in ("num_requests_running", "num_requests_waiting"))

    def is_idle(self):
        return self.load() == (0, 0) and self.metric("vllm:kv_cache_usage_perc") == 0


def finish(connection):
    with contextlib.closing(connection):
        return Reply(connection.getresponse())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
