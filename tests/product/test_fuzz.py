"""Each of our parsers takes or refuses mutated input, and never crashes or spins. `make fuzz` runs longer."""

import base64
import contextlib
import json
import math
import shutil
from pathlib import Path

import pytest
import yaml
from support import checkpoints, ggufs, media, records
from support.agents import ADD, dress, for_anthropic, for_responses, function, hermes, past_call, user
from support.fuzzing import fuzz
from support.gateways import Backend
from support.servers import CHAT, COMPLETIONS, INSTANT, MESSAGES, RESPONSES, Server

from tokenmill import LLM, InvalidRequestError, SamplingParams, TokenmillError
from tokenmill.errors import EngineError, FileError
from tokenmill.fleet.submit import FleetFile
from tokenmill.gateway.relay.reply_state import ReplyState
from tokenmill.lab.client.reply import GenerationRequest, Reply, StreamError
from tokenmill.lab.client.stream import StreamReader
from tokenmill.lab.diagnose.names import load_names
from tokenmill.lab.evals.suite import load_suite
from tokenmill.lab.plan.hardware import load_catalogue
from tokenmill.lab.report.tables import tables
from tokenmill.lab.runs.run import load_run
from tokenmill.lab.traces.trace import TraceSource
from tokenmill.lab.workload.file import load_workload
from tokenmill.protocol import form
from tokenmill.protocol.errors import BrokenReplyError
from tokenmill.protocol.reply_reader import read_event
from tokenmill.protocol.sse import EventSplitter, data_of
from tokenmill.settings import ServeSettings
from tokenmill.settings.files import read_config
from tokenmill.telemetry.engines import Scrape, parse_samples
from tokenmill.text import harmony
from tokenmill.text.reply import ReplyParser, ReplyPart, ReplyShape, Tags
from tokenmill.text.tools import formats
from tokenmill.text.tools.definitions import read_tool_use

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^a+$", "maxLength": 5},
        "n": {"anyOf": [{"type": "integer", "minimum": 1}, {"$ref": "#/$defs/xs"}]},
    },
    "$defs": {"xs": {"type": "array", "items": {"enum": ["x", 2]}, "maxItems": 2}},
    "required": ["name"],
}
STRICT = {"type": "function", "function": {"name": "exact", "strict": True, "parameters": SCHEMA}}
TEXT = {"type": "text", "text": "add them"}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "stream": True}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    user([TEXT]),
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [past_call()]},
    {"role": "tool", "tool_call_id": "call_1", "content": "3"},
]
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": ""}
BLOCKS = [
    user([TEXT]),
    {"role": "assistant", "content": [THOUGHT, {"type": "tool_use", "id": "t1", "name": "add", "input": {"a": 1}}]},
    user([{"type": "tool_result", "tool_use_id": "t1", "content": [TEXT], "is_error": False}]),
]
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "add them"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
    {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"a": 1}'},
    {"type": "function_call_output", "call_id": "c1", "output": "3"},
]
REPLAYED = [
    {"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": [for_responses(ADD)]}]},
    user("x"),
    {"type": "tool_search_call", "call_id": "c1", "arguments": {"query": "q"}},
    {"type": "tool_search_output", "call_id": "c1", "tools": [{"type": "custom", "name": "patch"}]},
    {"type": "mcp_call", "id": "m", "name": "f", "output": "3"},
    {"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "n"}]}},
]
OLLAMA_HISTORY = [
    user("add them"),
    {"role": "assistant", "thinking": "hm", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]},
    {"role": "tool", "tool_name": "add", "content": "3"},
]
OPTIONS = {"num_predict": 4, "repeat_penalty": 1.1, "stop": ["a"], "num_ctx": 9}
CHOSEN = {"type": "function", "function": {"name": "exact"}}
REQUESTS = [
    (CHAT, {"messages": HISTORY, "tools": [ADD, STRICT], "tool_choice": CHOSEN, "max_tokens": 4, **SAMPLING}),
    (CHAT, {"messages": [user("x")], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    (CHAT, {"messages": [user("x")], "stop": ["a"], "seed": 1, "logit_bias": {"5": 1}, "cache_salt": "s", "user": "u"}),
    (COMPLETIONS, {"prompt": [[5, 6], [7]], "n": 2, "logprobs": 2, "echo": True, "priority": 1, **SAMPLING}),
    (MESSAGES, {"system": [TEXT], "messages": BLOCKS, "tools": [for_anthropic(ADD)], "max_tokens": 4, **SAMPLING}),
    (MESSAGES, {"messages": [user("x")], "max_tokens": 9, "thinking": {"type": "enabled", "budget_tokens": 4}}),
    (RESPONSES, {"input": ITEMS, "tools": [for_responses(ADD)], "reasoning": {"effort": "low"}, **SAMPLING}),
    (RESPONSES, {"input": "x", "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}}),
    (RESPONSES, {"input": REPLAYED, "store": True, "top_logprobs": 1, "max_output_tokens": 4}),
    ("/api/chat", {"messages": OLLAMA_HISTORY, "tools": [ADD], "think": False, "options": OPTIONS}),
    ("/api/generate", {"prompt": "x", "system": "s", "format": SCHEMA, "options": OPTIONS, "stream": False}),
    ("/tokenize", {"messages": HISTORY, "tools": [ADD], "chat_template_kwargs": {"enable_thinking": False}}),
]


@pytest.fixture(scope="module")
def dressed(tiny, tmp_path_factory):
    return dress(tiny, tmp_path_factory.mktemp("fuzz") / "model", "qwen3")


def fuzz_requests(server, rounds, requests, **added):
    def make(fuzzer):
        path, body = fuzzer.choice(requests)
        return path, fuzzer.lines([body | added]) if fuzzer.random() < 0.2 else json.dumps(fuzzer.value(body) | added)

    def check(request):
        reply = server.request(*request)
        assert reply.status in (200, 400, 404), reply.text
        if reply.status != 200:
            error = reply.json["error"]
            assert error if request[0].startswith("/api/") else error["message"]
        assert not any("error" in each or each.get("type") == "response.failed" for each in reply.events), reply.text
        return reply.status == 200

    fuzz(rounds, make, check)


def test_requests_to_a_server(serve, dressed):
    server = serve("--max-model-len", 1024, "--default-max-tokens", 4, model=dressed)
    fuzz_requests(server, 300, REQUESTS)
    assert server.metric("tokenmill:engine_restarts_total") == 0


def test_what_a_gateway_sends_to_continue_a_stream(serve):
    server, header = serve("--simulate"), {"X-Tokenmill-Resume": "1"}
    body = {"prompt": "a", "n": 2, "max_tokens": 4, "stream": True}
    ticket = json.loads(base64.b64decode(server.request(COMPLETIONS, body, header).headers["X-Tokenmill-Resume"]))

    def make(fuzzer):
        resume = fuzzer.value({"ticket": ticket, "tokens": {"0": [5, 6], "1": [7]}, "events": 3})
        return resume | {"ticket": base64.b64encode(json.dumps(resume.get("ticket")).encode()).decode()}

    def check(resume):
        reply = server.request(COMPLETIONS, body | {"tokenmill_resume": resume}, header)
        assert reply.status in (200, 400, 409), reply.text
        assert not any("error" in each for each in reply.events), reply.text
        return reply.status == 200

    fuzz(150, make, check)


ASKED = {"truncate_prompt_tokens": -1, "user": "u"}
PICTURE = {"prompt": "fox", "size": "16x16", "seed": 1, "num_inference_steps": 1, "guidance_scale": 2.0}
OTHER_TASKS = {
    "embed": ("/v1/embeddings", {"input": ["a", "b"], "dimensions": 8, "encoding_format": "base64", **ASKED}),
    "rerank": ("/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, **ASKED}),
    "speak": ("/v1/audio/speech", {"input": "Hi.", "voice": "alloy", "speed": 2.0, "response_format": "wav"}),
    "image": ("/v1/images/generations", PICTURE | {"n": 1, "negative_prompt": "dog", "output_format": "png"}),
    "video": ("/v1/videos", PICTURE | {"seconds": "1", "fps": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", OTHER_TASKS)
def test_requests_to_other_kinds_of_model(serve, tmp_path, task):
    if task == "speak":
        media.from_hub(media.VOICE)
        server = serve(model=media.VOICE)
    elif task in ("embed", "rerank"):
        server = serve(model=media.save_pooled(tmp_path / "model", labels=int(task == "rerank")))
    else:
        server = serve("--max-output-pixels", 2000, model=media.save_diffusion(tmp_path / "model", task == "video"))
    path, body = OTHER_TASKS[task]

    def check(data):
        with contextlib.closing(server.open(path, data)) as connection:
            text = (reply := connection.getresponse()).read()
        # Video jobs may come faster than they end.
        assert reply.status in (200, 400, 404) or (task, reply.status) == ("video", 503), text
        return reply.status == 200

    fuzz(100, lambda fuzzer: fuzzer.lines([body]), check)
    assert server.metric("tokenmill:engine_restarts_total") == 0


def test_requests_that_a_gateway_translates(gateway):
    with Backend() as backend:
        translated = [each for each in REQUESTS if each[0] in (CHAT, MESSAGES, RESPONSES, "/api/chat")]
        fuzz_requests(gateway(backend), 300, translated, model="mock")


@pytest.fixture(scope="module")
def streams(dressed, tmp_path_factory):
    """Each API's events for a thought, some text and a call."""
    script = [{"text": f"<think>\nhm\n</think>\n\nOne moment.\n{hermes('add', a=1, b=2)}"}]
    asked = {"stream": True, "messages": [user("x")], "max_tokens": 500}
    bodies = {
        "chat": (CHAT, asked | {"tools": [ADD], "stream_options": {"include_usage": True}}),
        "messages": (MESSAGES, asked | {"tools": [for_anthropic(ADD)]}),
        "responses": (RESPONSES, {"stream": True, "input": "x", "tools": [for_responses(ADD)]}),
    }
    with Server(dressed, tmp_path_factory.mktemp("streams"), *INSTANT, script=script) as server:
        found = {api: server.request(*request).events for api, request in bodies.items()}
    # One of each shape, so that mutations are not spent on the many alike.
    return {api: list({len(json.dumps(each)): each for each in events}.values()) for api, events in found.items()}


def event_pieces(events):
    return lambda fuzzer: fuzzer.pieces(fuzzer.lines(events, lambda text: f"data: {text}\n\n"))


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_event_streams_in_the_gateway(streams, api):
    def check(pieces):
        splitter, reading = EventSplitter(), ReplyState(is_translated=True)
        events = [event for piece in pieces for event in splitter.feed(piece)]
        assert events == EventSplitter().feed(b"".join(pieces))
        for data in filter(None, map(data_of, events)):
            read_event(api, reading, data)
        assert reading.usage.completion_tokens >= 0

    fuzz(300, event_pieces(streams[api]), check, BrokenReplyError)


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_event_streams_in_the_load_generator(streams, api):
    def check(pieces):
        stream = StreamReader(GenerationRequest([], 500), reply := Reply(), api, print)
        for now, piece in enumerate(pieces, 1):
            stream.feed(piece, now)
        stream.finish()
        counts = reply.input_tokens, reply.tokens, reply.cached_tokens, reply.reasoning_tokens, reply.tpot
        assert all(0 <= (each or 0) < 2**63 for each in counts), counts

    fuzz(300, event_pieces(streams[api]), check, StreamError)


@pytest.mark.parametrize("form", [*formats.FORMATS.values(), formats.OLD_MISTRAL], ids=lambda f: f"{f.name}-{f.body}")
def test_tool_calls(form):
    typed = function("typed", n={"type": "integer"}, xs={"type": "array"}, s={"type": "string"})
    tools = read_tool_use([ADD, typed], None).allowed
    thought = Tags(*harmony.THOUGHT) if form is formats.HARMONY else Tags("<think>", "</think>")
    calls = form.spell([("typed", {"n": 1, "xs": [1.5, {"a": None}], "s": 'é"\\\n'}), ("add", {"a": 1, "b": 2})])

    def read(pieces):
        parser, found, arguments = ReplyParser(ReplyShape(thought, False, form, tools)), {}, ""
        for part, text in [*(event for piece in pieces for event in parser.feed(piece)), *parser.finish(False)]:
            text.encode()
            arguments = "" if part is ReplyPart.CALL else arguments + text
            assert part is not ReplyPart.FINISHED or isinstance(json.loads(arguments), dict)
            kind = part if part in (ReplyPart.THOUGHT, ReplyPart.TEXT) else ReplyPart.CALL
            found[kind] = found.get(kind, "") + text
        return found, parser.unparsed

    def check(pieces):
        whole = read(["".join(pieces)])
        assert read(pieces) == whole
        return ReplyPart.CALL in whole[0] and not whole[1]

    fuzz(150, lambda fuzzer: fuzzer.pieces(fuzzer.text(f"{thought[0]}hm{thought[1]}{calls}")), check)


TURN = {"t": 0.0, "type": "s", "in": 128, "out": 9, "hash_ids": [1, 2], "think_time": 1.0, "api_time": 1.0}
LOGGED = {"v": 1, "time": "2026-01-01T00:00:00.000Z", "route": CHAT, "status": 200, "priority": 0, "batch": False}
LOGGED |= {"prompt_tokens": 70, "completion_tokens": 5, "finish_reasons": ["stop"], "hash_scope": "a"}
TRACES = {
    "mooncake": [{"timestamp": at, "input_length": 600, "output_length": 5, "hash_ids": [1, at]} for at in (2, 900)],
    "weka": [{"block_size": 64, "requests": [TURN, {"t": 1.0, "type": "subagent", "requests": [TURN]}, TURN]}],
    "sharegpt": [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello there"}]}],
    "log": [LOGGED | {"prefix_hashes": [["ab12"]]}] * 2,
    "azure": b"TIMESTAMP,ContextTokens,GeneratedTokens\n2024-03-12 23:59:58.5,1200,30\n2024-03-13,4,7\n",
    "burst": b'Timestamp;Session ID;Request tokens;Response tokens\n5;a;"1200";30\n7,5;a;1300;7\n',
}


@pytest.mark.parametrize("seed", TRACES.values(), ids=TRACES)
def test_traces(tmp_path, seed):
    def check(data):
        (path := tmp_path / "trace").write_bytes(data)
        with contextlib.closing(TraceSource(path)) as trace:
            assert next(trace.conversations(0, False)).steps

    fuzz(150, lambda fuzzer: (fuzzer.data if isinstance(seed, bytes) else fuzzer.lines)(seed), check, FileError)


def test_records_of_runs(tmp_path):
    path = records.record(tmp_path / "run.jsonl", [*records.stage(records.requests(count=2)), *records.answers(1, 1)])
    header, *rows = map(json.loads, path.read_text().splitlines())

    def check(data):
        path.write_bytes(data)
        list(tables(run := load_run(path)))
        assert run.result()

    def make(fuzzer):
        return fuzzer.choice([json.dumps(header).encode() + b"\n" + fuzzer.lines(rows), fuzzer.lines([header, *rows])])

    fuzz(60, make, check, TokenmillError)


YAML = {
    "workload": lambda path: load_workload(str(path)),
    "fleet": FleetFile.read,
    "suite": lambda path: load_suite(str(path)),
    "hardware": load_catalogue,
    "metric-names": load_names,
    "serve": lambda path: ServeSettings.parse(*read_config(path, ServeSettings)),
}


@pytest.mark.parametrize("name", YAML)
def test_the_files_that_people_write(tmp_path, name):
    samples = Path(__file__).with_name("formats") / "1"
    shutil.copy(samples / "graders.py", tmp_path)
    seed = (samples / f"{name}.yaml").read_bytes()

    def make(fuzzer):
        return fuzzer.choice([fuzzer.data(seed), yaml.safe_dump(fuzzer.value(yaml.safe_load(seed))).encode()])

    def check(data):
        (path := tmp_path / "file.yaml").write_bytes(data)
        YAML[name](path)

    fuzz(80, make, check, TokenmillError)


def test_pages_of_metrics():
    ttft = "vllm:time_to_first_token_seconds"
    lines = [f'{ttft}_bucket{{a="\\"",le="0.5"}} 1', f"{ttft}_count 2", f"{ttft}_sum 1e0 17", "sglang:token_usage 0.5"]

    def check(text):
        scrape = Scrape(parse_samples(text))
        found = scrape.histogram("ttft")
        assert all(map(math.isfinite, scrape.signals().values()))
        assert not found or not any(map(math.isnan, found.buckets))
        return bool(found)

    fuzz(300, lambda fuzzer: fuzzer.text("\n".join(lines)), check)


def test_forms():
    data, kind = form.write({"model": "tiny", "file": ("a.wav", b"RIFF\r\n--"), "names[]": "é"})

    def check(given):
        assert form.fields(*given) is not None
        assert form.fields(*form.with_field(*given, "model", "other"))["model"] == "other"

    def make(fuzzer):
        return fuzzer.choice([(fuzzer.data(data), kind), (data, fuzzer.text(kind))])

    fuzz(300, make, check, InvalidRequestError)


def fuzz_model(model, path, rounds, make):
    def check(data):
        path.write_bytes(data)
        try:
            llm = LLM(model, max_model_len=64, max_num_seqs=2, threads=1, weight_cache=False)
            llm.generate([[5, 6]], SamplingParams(max_tokens=1))
        except EngineError as error:
            # Weights that are garbage can overflow.
            if "finite" not in str(error):
                raise AssertionError(error) from error

    fuzz(rounds, make, check, TokenmillError, seconds=20)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_configs(tmp_path, name, family):
    folder = checkpoints.save(tmp_path, family)
    values = json.loads((folder / name).read_text())
    fuzz_model(folder, folder / name, 25, lambda fuzzer: fuzzer.lines([values]))


def test_safetensors_headers(tiny, tmp_path):
    path = checkpoints.copy(tiny, tmp_path / "model") / "model.safetensors"
    end = 8 + int.from_bytes((data := path.read_bytes())[:8], "little")

    def make(fuzzer):
        header = fuzzer.choice([fuzzer.lines([json.loads(data[8:end])]), data[8:end].replace(b"BF16", b"I16", 1)])
        header = header if fuzzer.random() < 0.9 else data[8:end]
        return len(header).to_bytes(8, "little") + header + data[end:]

    fuzz_model(path.parent, path, 60, make)


def test_gguf_headers(tiny, tmp_path):
    ggufs.write(tiny, path := tmp_path / "model.gguf")
    data = path.read_bytes()
    tokens, tensors = data.index(b"tokenizer.ggml.tokens"), data.index(b"tokenizer.ggml.bos")

    def make(fuzzer):
        # In place, since a shift would only ever be found at the next length.
        at = fuzzer.choice([fuzzer.randrange(tokens + 60), fuzzer.randrange(tensors, tensors + 2000)])
        new = fuzzer.choice([fuzzer.randbytes(1), b"\0", b"\1", b"\x08", b"\x09", b"\xff" * 4, bytes(4)])
        return data[:at] + new + data[at + len(new) :]

    fuzz_model(path, path, 100, make)
