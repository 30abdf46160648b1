"""Input past a limit is refused, and large input is taken, within a cap on processor time and memory."""

import contextlib
import gzip
import json
import re
import struct
from pathlib import Path

import psutil
import pytest
from support.agents import ADD, dress, function, past_call, user
from support.fuzzing import capped
from support.gateways import Gateway
from support.servers import CHAT, COMPLETIONS, INSTANT, MESSAGES, RESPONSES, Server

from tokenmill import LLM, CheckpointError, InvalidRequestError, SettingsError
from tokenmill.errors import FileError
from tokenmill.gateway.relay.events import Splitter
from tokenmill.gateway.relay.reading import BrokenError
from tokenmill.lab.client import openai
from tokenmill.lab.client.reply import Ask, Reply, StreamError
from tokenmill.lab.client.stream import Stream
from tokenmill.lab.traces.trace import Trace
from tokenmill.lab.workload.file import load_workload
from tokenmill.protocol import form
from tokenmill.text.reply import Part, ReplyParser, ReplyShape, Tags
from tokenmill.text.tools import formats
from tokenmill.text.tools.definitions import read_tool_use

MIB = 1 << 20
HELLO = {"messages": [user("x")], "max_tokens": 1}


def constrained(schema):
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def doubling(levels):
    """A small schema that is huge once its references are followed."""
    refer = [{"$ref": f"#/$defs/d{level}"} for level in range(levels + 1)]
    definitions = {f"d{level}": {"allOf": [refer[level + 1]] * 2} for level in range(levels)}
    return refer[0] | {"$defs": definitions | {f"d{levels}": {"type": "integer"}}}


def turns(count):
    answered = [
        {"role": "assistant", "tool_calls": [past_call()]},
        {"role": "tool", "tool_call_id": "call_1", "content": "3"},
    ]
    return [user("x"), *answered * count]


REFUSED = {
    "body": lambda: (COMPLETIONS, {"prompt": "a" * 9 * MIB}),
    "compressed body": lambda: (COMPLETIONS, gzip.compress(bytes(256 * MIB), 1), {"Content-Encoding": "gzip"}),
    "nesting": lambda: (CHAT, b'{"messages":' + b"[" * 400_000 + b"]" * 400_000 + b"}"),
    "values": lambda: (CHAT, b'{"messages":[' + b"{}," * 2_000_000 + b"{}]}"),
    "digits": lambda: (COMPLETIONS, b'{"prompt":"a","seed":' + b"9" * 7 * MIB + b"}"),
    "prompt": lambda: (COMPLETIONS, {"prompt": "ab " * 2 * MIB}),
    "prompt of one word": lambda: (MESSAGES, HELLO | {"messages": [user("a" * 7 * MIB)]}),
    "token ids": lambda: (COMPLETIONS, {"prompt": [5] * 400_000}),
    "prompts": lambda: (COMPLETIONS, {"prompt": ["a"] * 400_000}),
    "messages": lambda: (CHAT, {"messages": [user("x")] * 100_000}),
    "items": lambda: (RESPONSES, {"input": [user("x")] * 100_000}),
    "calls": lambda: (CHAT, {"messages": turns(25_000), "tools": [ADD]}),
    "tools": lambda: (CHAT, HELLO | {"tools": [function(f"f{number}") for number in range(30_000)]}),
    "stops": lambda: (CHAT, HELLO | {"stop": ["ab"] * 400_000}),
    "biases": lambda: (CHAT, HELLO | {"logit_bias": dict.fromkeys(map(str, range(200_000)), 1)}),
    "text to count": lambda: ("/tokenize", {"prompt": "ab " * 2 * MIB}),
}
# About ten times what a coding agent sends.
TAKEN = {
    "prompt": lambda: (COMPLETIONS, {"prompt": "ab " * 40_000, "max_tokens": 1}),
    "calls": lambda: (CHAT, HELLO | {"messages": turns(800), "tools": [ADD]}),
    "tools": lambda: (CHAT, HELLO | {"tools": [function(f"f{number}") for number in range(400)]}),
    "notes": lambda: (CHAT, HELLO | {"metadata": {"note": "a" * 7 * MIB}}),
}


@pytest.fixture(scope="module")
def servers(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("caps")
    with (
        Server(dress(tiny, folder / "model", "qwen3"), folder, *INSTANT) as server,
        Gateway(folder, server, settings={"max_body_bytes": "8MiB"}) as gateway,
    ):
        yield server, gateway


@contextlib.contextmanager
def costing_little(servers, seconds=15, megabytes=300):
    processes = [psutil.Process(each.process.pid) for each in servers]

    def spent(process):
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
        return sum(process.cpu_times()[:2]), int(peak) >> 10

    for process in processes:
        # Resets the peak.
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    before = list(map(spent, processes))
    yield
    for (time, peak), (time_before, peak_before) in zip(map(spent, processes), before, strict=True):
        assert time - time_before < seconds
        assert peak - peak_before < megabytes


@pytest.mark.parametrize("name", REFUSED)
def test_a_request_past_a_limit_is_refused(servers, name):
    with costing_little(servers):
        for each in servers:
            reply = each.request(*REFUSED[name]())
            assert reply.status in (400, 413), reply.text[:300]
            assert len(reply.text) < 2000


@pytest.mark.parametrize("name", TAKEN)
def test_a_large_request_is_taken(servers, name):
    with costing_little(servers):
        reply = servers[1].request(*TAKEN[name]())
        assert reply.status == 200, reply.text[:300]


def test_a_schema_that_multiplies_is_answered_or_refused(servers):
    with costing_little(servers):
        assert servers[0].request(CHAT, constrained(doubling(40))).status in (200, 400)


@pytest.mark.parametrize("line", [b'data: {"a": [\n', b"data: aaaa"])
def test_an_event_with_no_end_is_refused(line):
    splitter, stream = Splitter(), Stream(Ask([], 1), Reply(), openai.take, print)
    for feed, error in ((splitter.feed, BrokenError), (lambda data: stream.feed(data, 0), StreamError)):
        with capped(20, 200), pytest.raises(error, match="no end"):
            list(map(feed, [line * 400] * 20_000))


@pytest.mark.parametrize("form", formats.FORMATS.values(), ids=lambda each: each.name)
def test_a_call_that_writes_a_large_file_is_read_a_few_characters_at_a_time(form):
    arguments = {"text": 'print("<a>")\n' * 20_000}
    tools = read_tool_use([function("write", text={"type": "string"})], None).allowed
    parser, text = (
        ReplyParser(ReplyShape(Tags("<think>", "</think>"), False, form, tools)),
        form.spell([("write", arguments)]),
    )
    with capped(10, 100):
        events = [event for at in range(0, len(text), 4) for event in parser.feed(text[at : at + 4])] + parser.finish(
            False
        )
    assert json.loads("".join(own for part, own in events if part in (Part.ARGUMENTS, Part.FINISHED))) == arguments


def test_a_form_of_endless_parts_is_refused():
    part = b'--cut\r\nContent-Disposition: form-data; name="a[]"\r\n\r\n1\r\n'
    with capped(2, 100), pytest.raises(InvalidRequestError):
        form.fields(part * 500_000 + b"--cut--", "multipart/form-data; boundary=cut")


def test_yaml_that_multiplies_is_refused(tmp_path):
    lines = [f"  a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 12)]
    (path := tmp_path / "workload.yaml").write_text("\n".join(["request:", "  a0: &a0 [1]", *lines]))
    with capped(5, 200), pytest.raises(SettingsError, match="aliases"):
        load_workload(str(path))


@pytest.mark.parametrize("head", [b'{"input_length": "', b"TIMESTAMP,ContextTokens,GeneratedTokens\n", b""])
def test_a_trace_with_an_endless_line_is_refused(tmp_path, head):
    (path := tmp_path / "trace.gz").write_bytes(gzip.compress(head) + gzip.compress(b"a" * 64 * MIB, 1) * 32)
    with capped(20, 1200), pytest.raises(FileError):
        Trace(path)


@pytest.mark.parametrize("counts", [(2**62, 0), (0, 2**62)])
def test_a_gguf_header_with_endless_entries_is_refused(tmp_path, counts):
    with (path := tmp_path / "model.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, *counts))
        file.truncate(4096 * MIB)
    with capped(5, 300), pytest.raises(CheckpointError):
        LLM(path)
