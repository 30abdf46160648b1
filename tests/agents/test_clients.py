"""The real Claude Code and Codex, against a simulated model. docs/agents.md says how to run these."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from support.agents import hermes
from support.servers import INSTANT, MESSAGES, RESPONSES

CODEX_CONFIG = """
model = "tiny"
model_provider = "tokenmill"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false

[model_providers.tokenmill]
name = "Tokenmill"
base_url = "{url}/v1"
env_key = "TOKENMILL_API_KEY"
wire_api = "responses"
"""
QUIET = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER")
ANSWER = {"match": "zebra-42", "text": "<think>\nRead.\n</think>\n\nThe word is in the file."}

pytestmark = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"] or not (shutil.which("claude") and shutil.which("codex")),
    reason="needs claude and codex on PATH, and a network with nothing but loopback",
)


class Agents:
    def __init__(self, server, folder):
        self._server = server
        self._work, home = folder / "work", folder / "home"
        (home / ".codex").mkdir(parents=True)
        (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(url=server.url))
        self._env = dict.fromkeys(QUIET, "1") | {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "TMPDIR": str(folder / "work"),
            "CLAUDE_CODE_TMPDIR": str(folder / "work"),
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_AUTH_TOKEN": "secret",
            "ANTHROPIC_MODEL": "tiny",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "tiny",
            "TOKENMILL_API_KEY": "secret",
        }

    def run(self, *command):
        options = {"cwd": self._work, "env": self._env, "stdin": subprocess.DEVNULL, "timeout": 300}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        return result.stdout + result.stderr

    def requests(self, route):
        return [line for line in map(json.loads, self._server.stdout.splitlines()) if line["route"] == route]


@pytest.fixture
def start(serve, qwen, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "word.txt").write_text("zebra-42\n")

    def start(*script, context=131072):
        flags = (*INSTANT, "--max-model-len", context)
        return Agents(serve(*flags, model=qwen, script=list(script), key="secret"), tmp_path)

    return start


def read(tool, path):
    arguments = {"file_path": str(path)} if tool == "Read" else {"cmd": f"cat {Path(path).name}"}
    return f"<think>\nI must look.\n</think>\n\n{hermes(tool, **arguments)}"


@pytest.mark.parametrize(
    ("command", "tool", "route"),
    [(["claude", "-p"], "Read", MESSAGES), (["codex", "exec", "--skip-git-repo-check"], "exec_command", RESPONSES)],
    ids=["claude", "codex"],
)
def test_an_agent_reads_a_file_and_answers_from_the_cache(start, tmp_path, command, tool, route):
    agents = start(ANSWER, {"text": read(tool, tmp_path / "work" / "word.txt")})
    assert "The word is in the file." in agents.run(*command, "Which word is in word.txt?")
    first, second = agents.requests(route)
    print(command[0], first["prompt_tokens"], second["prompt_tokens"], second["cached_tokens"])
    assert (first["finish_reasons"], second["finish_reasons"]) == (["tool_calls"], ["stop"])
    assert second["cached_tokens"] >= 0.9 * second["prompt_tokens"]
