"""Real frameworks, each given only a base URL, a model name and a key. `make clients` installs and runs them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import media
from support.agents import hermes
from support.gateways import Gateway
from support.servers import INSTANT, Server

CLIENTS = os.environ.get("TEST_CLIENTS")
PROGRAMS = Path(__file__).with_name("programs")
THOUGHT = "I must look."
ANSWER = "It is sunny in Oslo."
# The first rule that matches wins.
SCRIPT = [
    {"match": "Forecast for Bergen", "text": json.dumps({"summary": ANSWER})},
    {"match": "Forecast for Oslo", "text": f"<think>\nNow I know.\n</think>\n\n{ANSWER}"},
    {"match": "Write a report", "text": hermes("weather", city="Bergen")},
    {"text": f"<think>\n{THOUGHT}\n</think>\n\n{hermes('weather', city='Oslo')}"},
]
KEY_VARIABLES = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "HOSTED_VLLM_API_KEY", "COHERE_API_KEY", "OLLAMA_API_KEY"]


def run(program, job, server, folder):
    if program.endswith(".mjs"):
        # Node looks for packages beside the program.
        command = ["node", shutil.copy(PROGRAMS / program, CLIENTS)]
    else:
        command = [f"{CLIENTS}/venv/bin/python", PROGRAMS / program]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)} | dict.fromkeys(KEY_VARIABLES, server._key)
    done = subprocess.run([*command, job, server.url], cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module", params=["direct", "gateway"])
def chat_server(request, qwen, tmp_path_factory):
    """A simulated Qwen3. The gateway has two replicas of it, so that no state can hide in one."""
    folder = tmp_path_factory.mktemp("clients")
    with Server(qwen, folder, *INSTANT, script=SCRIPT, key="secret") as server:
        if request.param == "direct":
            yield server
            return
        with (
            Server(qwen, folder, *INSTANT, script=SCRIPT, key="secret") as other,
            Gateway(folder, server, other, main={"api_key": {"env": "KEY"}}, env={"KEY": "secret"}) as gateway,
        ):
            gateway.lock()
            yield gateway


@pytest.mark.parametrize(
    ("program", "job", "num_loops"),
    [
        ("use_langchain.py", "chat", 2),
        ("use_langchain.py", "responses", 2),
        ("use_llama_index.py", "chat", 1),
        ("use_pydantic_ai.py", "chat", 2),
        ("use_pydantic_ai.py", "responses", 2),
        ("use_pydantic_ai.py", "messages", 2),
        ("use_openai_agents.py", "chat", 2),
        ("use_openai_agents.py", "responses", 2),
        ("use_litellm.py", "chat", 2),
        ("use_litellm.py", "messages", 2),
        ("use_litellm.py", "ollama", 2),
        ("use_ai_sdk.mjs", "chat", 2),
        ("use_ai_sdk.mjs", "responses", 2),
        ("use_ai_sdk.mjs", "messages", 2),
    ],
)
def test_a_tool_loop_ends_in_the_answer(chat_server, tmp_path, program, job, num_loops):
    output = run(program, job, chat_server, tmp_path)
    assert output.count(ANSWER) == num_loops, output
    assert "think>" not in output
    assert "tool_call" not in output
    # Its chat provider has no field for reasoning.
    if program == "use_ai_sdk.mjs" and job != "chat":
        assert THOUGHT in output


@pytest.mark.parametrize(
    ("program", "flags"), [("use_langchain.py", []), ("use_llama_index.py", ["--truncate-inputs"])]
)
def test_retrieval_finds_the_same_text(serve, tmp_path, program, flags):
    server = serve(*flags, model=media.save_pooled(tmp_path / "embedder"), key="secret")
    assert run(program, "embeddings", server, tmp_path) == "Oslo is in Norway.\n"


def test_litellm_reranks(serve, tmp_path):
    server = serve(model=media.save_pooled(tmp_path / "reranker", labels=1), key="secret")
    assert run("use_litellm.py", "rerank", server, tmp_path).count("[0, 1]") == 2


def test_lm_eval_gets_the_models_own_log_probabilities(serve, tmp_path):
    server = serve(key="secret")
    scores = json.loads(run("use_lm_eval.py", "completions", server, tmp_path).splitlines()[-1])
    reply = server.complete("0 + 1 = 1", add_special_tokens=False, echo=True, logprobs=1, max_tokens=1)
    # A token is a byte, so a choice is two: the space and the digit.
    logprobs = reply.json["choices"][0]["logprobs"]
    assert scores[0][1] == pytest.approx(sum(logprobs["token_logprobs"][-3:-1]), abs=1e-4)
