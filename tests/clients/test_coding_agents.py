"""The real Claude Code and Codex, against a simulated model. `make clients` installs and runs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support.agents import dress, hermes
from support.servers import CHAT, INSTANT, MESSAGES, RESPONSES

from tokenmill.text.tools.formats import GEMMA4, HERMES, QWEN3_CODER

CODEX_CONFIG = """
model = "tiny"
model_provider = "tokenmill"
model_context_window = 131072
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
QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_AUTOUPDATER",
)
# For each template: its format, and how the model writes a thought.
THINK = "<think>\nI must look.\n</think>\n\n"
OPENED_THINK = THINK.removeprefix("<think>\n")
CHANNEL = "<|channel>thought\nI must look.\n<channel|>"
TEMPLATES = {
    "qwen3": (HERMES, THINK),
    "qwen3_5_think": (QWEN3_CODER, OPENED_THINK),
    "qwen3_8": (QWEN3_CODER, OPENED_THINK),
    "gemma4_v6": (GEMMA4, CHANNEL),
    "gemma4_v10": (GEMMA4, CHANNEL),
}


class Agents:
    def __init__(self, server, folder, url, key):
        self._server = server
        self._work, home = folder / "work", folder / "home"
        (home / ".codex").mkdir(parents=True)
        (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(url=url))
        self._env = dict.fromkeys(QUIET, "1") | {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "TMPDIR": str(folder / "work"),
            "CLAUDE_CODE_TMPDIR": str(folder / "work"),
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": key,
            "ANTHROPIC_MODEL": "tiny",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "tiny",
            "TOKENMILL_API_KEY": key,
        }

    def run(self, *command, **settings):
        options = {"cwd": self._work, "env": self._env | settings, "stdin": subprocess.DEVNULL, "timeout": 300}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        return result.stdout + result.stderr

    def requests(self, route):
        """Less the gateway's tests of the server's health, which ask for one token."""
        lines = map(json.loads, self._server.stdout.splitlines())
        return [line for line in lines if line["route"] in (route, CHAT) and line.get("stream") is not False]


@pytest.fixture(params=["direct", "gateway", "translated"])
def start(request, serve, gateway, qwen, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "word.txt").write_text("zebra-42\n")

    def start(*script, context=131072, model=qwen):
        flags = (*INSTANT, "--max-model-len", context)
        server = serve(*flags, model=model, script=list(script), key="secret")
        if request.param == "direct":
            return Agents(server, tmp_path, server.url, "secret")
        main = {"api_key": {"env": "KEY"}} | ({"apis": "chat"} if request.param == "translated" else {})
        front = gateway(server, main=main, env={"KEY": "secret"})
        return Agents(server, tmp_path, front.url, front.lock())

    return start


def read(form, tool, path):
    arguments = {"file_path": str(path)} if tool == "Read" else {"cmd": f"cat {Path(path).name}"}
    # Gemma ends such a reply with the token that starts the result.
    return form.spell([(tool, arguments)]) + ("<|tool_response>" if form is GEMMA4 else "")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("command", "tool", "route"),
    [(["claude", "-p"], "Read", MESSAGES), (["codex", "exec", "--skip-git-repo-check"], "exec_command", RESPONSES)],
    ids=["claude", "codex"],
)
def test_an_agent_reads_a_file_and_answers_from_the_cache(start, tiny, tmp_path, template, command, tool, route):
    form, thought = TEMPLATES[template]
    answer = {"match": "zebra-42", "text": f"{thought}The word is in the file."}
    call = {"text": f"{thought}Reading it.\n\n{read(form, tool, tmp_path / 'work' / 'word.txt')}"}
    agents = start(answer, call, model=dress(tiny, tmp_path / "model", template))
    limits = {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8192"}
    output = agents.run(*command, "Which word is in word.txt?", **limits)
    assert "The word is in the file." in output
    assert not any(marker in output for marker in ("</think>", "<channel|>", "tool_call"))
    first, second = agents.requests(route)
    known = first["prompt_tokens"] + first["completion_tokens"]
    print(f"{command[0]}, {template}: {second['cached_tokens']} of {second['prompt_tokens']} cached, {known} known")
    assert (first["finish_reasons"], second["finish_reasons"]) == (["tool_calls"], ["stop"])
    assert second["cached_tokens"] >= 0.9 * second["prompt_tokens"]
    # These templates can write the reply as it was generated, so only its last block is computed again.
    if form is QWEN3_CODER or (template, command[0]) == ("gemma4_v10", "claude"):
        assert second["cached_tokens"] >= known - 16


def test_claude_code_compacts_when_the_prompt_is_too_long(start):
    # Claude Code asks again for a summary that lacks its tags.
    summarize = {"match": "<summary>", "text": "<summary>The user sent tildes.</summary>"}
    agents = start({"match": "^^^^", "text": "Answered."}, summarize, context=66_000)
    agents.run("claude", "-p", "~" * 13_000)
    assert "Answered." in agents.run("claude", "-p", "--continue", "^" * 13_000)
    first, summary, last = [line["prompt_tokens"] for line in agents.requests(MESSAGES) if line["status"] == 200]
    assert first + 13_000 > 66_000 > summary > last


def test_codex_compacts_even_a_history_that_is_too_long_to_summarize_whole(start, tmp_path):
    (tmp_path / "work" / "word.txt").write_text("~" * 9000)
    summary = {"match": "CONTEXT CHECKPOINT", "text": "short-version"}
    calls = {"text": hermes("exec_command", cmd="cat word.txt") * 4}
    agents = start({"match": "short-version", "text": "Compacted."}, summary, calls, context=42_000)
    assert "Compacted." in agents.run("codex", "exec", "--skip-git-repo-check", "-c", "model_context_window=42000", "a")
    assert "context_length_exceeded" in [line.get("error") for line in agents.requests(RESPONSES)]
