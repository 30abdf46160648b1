import contextlib
import itertools

import pytest
from support.agents import dress, hermes
from support.apis import APIS
from support.servers import INSTANT, Server

HALF = '<tool_call>\n{"name": "add", "arguments": {"a": 1, '
# The first rule that matches wins, so a later turn's comes before an earlier one's.
SCRIPT = {
    "RESULT-B": '{"ok": true}',
    "RESULT-A": f"<think>\nNow the weather.\n</think>\n\n{hermes('weather', city='São Tomé')}",
    "two sums": f"<think>\nTwo sums.\n</think>\n\nAdding.\n{hermes('add', a=1, b=2)}\n{hermes('add', a=3, b=4)}",
    "long ones": f"<think>\n{'^' * 99}\n</think>\n\n{'~' * 99}\n" + hermes("weather", city="#" * 99) * 2,
    "one sum": hermes("add", a=1, b=2),
    "good and bad": f"{hermes('add', a=1, b=2)}\n{HALF}",
    "half a call": HALF,
    "a poem": "Roses are red.",
    "</think>\n\n": "4 Next: x",
    "ponder": "<think>\nNext: add\n</think>\n\n4 Next: x",
    "unclosed": f"<think>\nI will add.\n{hermes('add', a=1, b=2)}",
    "say nothing": "<think>\nhm\n</think>",
    "namespaced": hermes("mcp__files__read", path="a"),
    "patch it": hermes("apply_patch", input='*** Begin\n+ "é"\n'),
}


@pytest.fixture(scope="session")
def qwen(tiny, tmp_path_factory):
    return dress(tiny, tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.fixture(scope="session")
def script():
    return [{"match": match, "text": text} for match, text in SCRIPT.items()]


@pytest.fixture(scope="session")
def server(qwen, script, tmp_path_factory):
    """A simulated Qwen3, which tests share."""
    with Server(qwen, tmp_path_factory.mktemp("server"), *INSTANT, script=script, key="secret") as running:
        yield running


@pytest.fixture(
    params=list(itertools.product(APIS, [False, True])), ids=lambda way: way[0].__name__ + "-streamed" * way[1]
)
def talk(request, server):
    """Starts conversations on each API, streamed and not."""
    api, stream = request.param

    def start(*tools, on=server):
        talk = api(on, stream, tools)
        stack.enter_context(talk.client)
        return talk

    with contextlib.ExitStack() as stack:
        yield start
