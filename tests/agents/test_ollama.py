"""Ollama's API with its own SDK, on a server and through a gateway."""

import json

import ollama
import pytest
from ollama import _types as sdk_types
from support.agents import ADD, WEATHER, user
from support.endpoints import DROP, event
from support.gateways import Backend, Cutter, Gateway, streamed
from support.sdk_fields import missing
from support.servers import CHAT

from tokenmill.protocol.body import Body
from tokenmill.protocol.fields import ollama as table
from tokenmill.protocol.ollama.requests import convert
from tokenmill.settings import ServeSettings

pytestmark = pytest.mark.slow

TOOLS = [ADD, WEATHER]
IGNORED = "X-Tokenmill-Ignored-Fields"
KEYED = {"main": {"api_key": {"env": "KEY"}}, "env": {"KEY": "secret"}}


@pytest.fixture(scope="module", params=["server", "gateway"])
def front(request, server, tmp_path_factory):
    if request.param == "server":
        yield server
        return
    with Gateway(tmp_path_factory.mktemp("gateway"), server, **KEYED) as running:
        running.lock()
        yield running


@pytest.fixture
def client(front):
    return front.ollama()


def chat(client, stream, messages, **options):
    """The assistant's message and the last chunk."""
    reply = client.chat("tiny", messages, stream=stream, **options)
    chunks = list(reply) if stream else [reply]
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    message = ollama.Message(
        role="assistant",
        content="".join(chunk.message.content for chunk in chunks),
        thinking="".join(chunk.message.thinking or "" for chunk in chunks),
        tool_calls=[call for chunk in chunks for call in chunk.message.tool_calls or ()],
    )
    return message, chunks[-1]


def converted(route, **fields):
    return convert(route, Body(fields), ["tiny"], 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_has_the_prompts_of_the_chat_api(client, server, stream):
    first, end = chat(client, stream, [user("two sums")], tools=TOOLS, think=True)
    assert (first.thinking, first.content.strip(), end.done_reason) == ("Two sums.", "Adding.", "stop")
    assert [call.function.arguments for call in first.tool_calls] == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert 0 < end.eval_duration <= end.total_duration

    results = [{"role": "tool", "tool_name": "add", "content": text} for text in ("3", "RESULT-A")]
    second, end = chat(client, stream, [user("two sums"), first, *results], tools=TOOLS)
    assert second.tool_calls[0].function.arguments == {"city": "São Tomé"}

    said = server.chat("two sums", tools=TOOLS).json["choices"][0]["message"]
    results = [each | {"tool_call_id": call["id"]} for each, call in zip(results, said["tool_calls"], strict=True)]
    # The SDK orders a tool's keys in its own way, which changes no count of these one-byte tokens.
    usage = server.request(CHAT, {"messages": [user("two sums"), said, *results], "tools": TOOLS}).json["usage"]
    assert (end.prompt_eval_count, end.eval_count) == (usage["prompt_tokens"], usage["completion_tokens"])


@pytest.mark.parametrize("stream", [False, True])
def test_think_options_and_format_take_effect(client, stream):
    thought, _ = chat(client, stream, [user("ponder")])
    unthought, _ = chat(client, stream, [user("ponder")], think=False)
    assert (thought.thinking, unthought.thinking) == ("Next: add", "")

    cut, end = chat(client, stream, [user("a poem")], options={"num_predict": 5, "num_ctx": 99, "mirostat": 0})
    assert (cut.content, end.done_reason, end.eval_count) == ("Roses", "length", 5)
    assert (
        chat(client, stream, [user("a poem")], options={"stop": [" red"], "num_predict": -1})[0].content == "Roses are"
    )

    schema = {"type": "object", "properties": {"ok": {"const": 7}}, "required": ["ok"], "additionalProperties": False}
    assert json.loads(chat(client, stream, [user("RESULT-B")], format=schema)[0].content) == {"ok": 7}
    assert isinstance(json.loads(chat(client, stream, [user("a poem")], format="json")[0].content), dict)


@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_call_is_text_and_never_a_call(client, stream):
    message, _ = chat(client, stream, [user("good and bad")], tools=TOOLS)
    assert (len(message.tool_calls), '{"a": 1, ' in message.content) == (1, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("raw", [False, True])
def test_generate_uses_the_template_unless_it_is_raw(client, server, stream, raw):
    reply = client.generate("tiny:latest", "a poem", system=None if raw else "Be brief.", raw=raw, stream=stream)
    chunks = list(reply) if stream else [reply]
    assert ("".join(chunk.response for chunk in chunks), chunks[-1].model) == ("Roses are red.", "tiny:latest")
    same = {"prompt": "a poem"} if raw else {"messages": [{"role": "system", "content": "Be brief."}, user("a poem")]}
    assert chunks[-1].prompt_eval_count == server.request("/tokenize", same).json["count"]


def test_a_stream_is_the_default_and_what_is_left_out_is_named(front):
    reply = front.request("/api/generate", {"prompt": "a poem", "keep_alive": "5m", "options": {"num_ctx": 9}})
    assert (reply.headers["Content-Type"], reply.headers[IGNORED]) == (
        "application/x-ndjson",
        "keep_alive, options.num_ctx",
    )
    assert {json.loads(line)["model"] for line in reply.text.splitlines()} == {"tiny"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("raw", [False, True])
def test_log_probabilities_spell_the_reply(client, stream, raw):
    reply = client.generate("tiny", "a poem", raw=raw, stream=stream, logprobs=True, top_logprobs=1)
    chunks = list(reply) if stream else [reply]
    entries = [entry for chunk in chunks for entry in chunk.logprobs or ()]
    assert "".join(entry.token for entry in entries).startswith("Roses are red.")
    assert [len(entry.top_logprobs) for entry in entries] == [1] * chunks[-1].eval_count


def test_a_listed_name_works_in_the_other_apis(client, front):
    [listed] = client.list().models
    assert front.chat("a poem", model=listed.model).content == "Roses are red."
    assert front.request(f"/v1/models/{listed.model}").status == 200
    assert front.chat("a poem", model="tiny:other").status == 404


def test_on_ollamas_port_the_root_greets_all_but_browsers(front):
    host = {"Host": "localhost:11434"}
    assert front.request("/", headers=host).text == "Ollama is running"
    assert front.request("/", headers=host, method="HEAD").status == 200
    for headers in (host | {"Accept": "text/html,*/*"}, {}):
        assert front.request("/", headers=headers).headers["Content-Type"].startswith("text/html")


def test_the_origins_of_desktop_apps_can_be_allowed():
    origins = ["file://", "app://notes.example", "tauri://localhost", "vscode-webview://0a1b"]
    assert ServeSettings.parse({"model": "m", "allowed_origins": origins}).allowed_origins == origins


def test_a_request_with_no_prompt_only_asks_for_the_model(client):
    assert client.generate("tiny").done_reason == client.chat("tiny").done_reason == "load"
    with pytest.raises(ollama.ResponseError, match=r"'other' is not served here.*404"):
        client.generate("other")


def test_the_model_is_listed_and_described(client, front):
    [listed] = client.list().models
    [running] = client.ps().models
    assert (listed.model, listed.digest) == ("tiny:latest", running.digest)
    shown = client.show(listed.model)
    assert shown.capabilities == ["completion", "tools", "thinking"]
    context = shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"]
    assert context == running.context_length == front.request("/v1/models").json["data"][0]["max_model_len"]
    assert front.request("/api/version").json["version"] == "0.24.0"
    with pytest.raises(ollama.ResponseError, match="404"):
        client.show("other")


def test_what_is_installed_cannot_be_changed(client, tmp_path):
    (tmp_path / "blob").write_text("x")
    changes = [
        lambda: client.pull("other"),
        lambda: client.push("tiny"),
        lambda: client.create("new", from_="tiny"),
        lambda: client.copy("tiny", "new"),
        lambda: client.delete("tiny"),
        lambda: client.create_blob(tmp_path / "blob"),
    ]
    for change in changes:
        with pytest.raises(ollama.ResponseError, match=r"The operator chooses them.*403"):
            change()
    assert [step.status for step in client.pull("tiny", stream=True)] == [client.pull("tiny").status] == ["success"]


def test_every_route_needs_the_key(front):
    posts = ["chat", "generate", "embed", "embeddings", "show", "pull", "push", "create", "copy", "blobs/x"]
    replies = [front.request(f"/api/{name}", {"model": "tiny"}, headers={}) for name in posts]
    replies += [front.request(f"/api/{name}", headers={}) for name in ("tags", "ps", "version")]
    replies.append(front.request("/api/delete", {"model": "tiny"}, headers={}, method="DELETE"))
    assert {(reply.status, type(reply.json["error"])) for reply in replies} == {(401, str)}


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("chat", {"messages": [{"role": "robot"}]}, "messages[0].role: "),
        ("chat", {"messages": [user("x") | {"images": [3]}]}, "messages[0].images[0]: "),
        ("chat", {"messages": [user("x") | {"images": ["AAAA"]}]}, "vision model"),
        ("chat", {"messages": [user("x")], "tools": [{"function": {}}]}, "tools[0].function.name: "),
        ("chat", {"messages": [user("x")], "think": "hard"}, "think: "),
        ("chat", {"messages": [user("x")], "format": "xml"}, "format: "),
        ("chat", {"messages": [user("x")], "options": {"temperature": -1}}, "temperature: "),
        ("chat", {"prompt": "x"}, "prompt: "),
        ("generate", {"prompt": "x", "context": [1, 2]}, "context: "),
        ("generate", {"prompt": "x", "template": "{{ .System }}"}, "template: "),
        ("generate", {"prompt": "x", "raw": True, "system": "y"}, "system: "),
        ("generate", {"prompt": "word " * 60_000}, "context length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_cause_in_ollamas_form(front, route, fields, cause):
    reply = front.request(f"/api/{route}", {"model": "tiny"} | fields)
    assert reply.status == 400
    assert cause in reply.json["error"]


def test_the_table_has_every_field_of_the_sdk():
    assert missing(sdk_types.ChatRequest, table.CHAT) == set()
    assert missing(sdk_types.GenerateRequest, table.GENERATE) == set()
    assert missing(sdk_types.EmbedRequest, table.EMBED) == set()
    assert missing(sdk_types.EmbeddingsRequest, table.EMBEDDINGS) == set()


def test_results_are_paired_with_their_calls_by_id_by_name_or_in_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "abca"]
    calls[2]["id"] = "own"
    results = [{"tool_name": "b"}, {"tool_call_id": "own"}, {}, {"tool_name": "a"}]
    messages = [{"role": "assistant", "tool_calls": calls}, *({"role": "tool"} | each for each in results)]
    sent = converted("chat", messages=messages).fields["messages"]
    assert [each["tool_call_id"] for each in sent[1:]] == ["call_1", "own", "call_0", "call_3"]


def test_ollamas_own_meanings_carry_over():
    begun = converted("chat", messages=[user("x"), {"role": "Assistant", "content": "So"}]).fields
    assert begun["continue_final_message"]
    placeholder = {"role": "assistant", "content": ""}
    assert converted("chat", messages=[user("x"), placeholder]).fields["messages"] == [user("x")]
    assert converted("generate", prompt="x", options={"repeat_penalty": 2}).fields["repetition_penalty"] == 2
    options = {"repeat_penalty": 2, "repeat_last_n": 0}
    assert "repetition_penalty" not in converted("generate", prompt="x", options=options).fields
    assert converted("generate", prompt="x", template="{{ .Prompt }}").kind == "completions"
    assert converted("generate", prompt="x", suffix="y").fields["suffix"] == "y"


def test_the_gateway_bills_limits_and_scopes_it(gateway, server):
    front = gateway(server, **KEYED, callers={"ada": {"requests_per_minute": 2}})
    front.lock()
    ends = [chat(front.ollama(), stream, [user("a poem")])[1] for stream in (False, True)]
    assert [(each["caller"], each["input_tokens"], each["output_tokens"]) for each in front.usage(2)] == [
        ("ada", end.prompt_eval_count, end.eval_count) for end in ends
    ]
    statuses = [front.request("/api/generate", {"prompt": "a poem"}).status for _ in range(4)]
    assert 429 in statuses

    front.lock("eve", "--model", "other")
    assert front.ollama().list().models == front.ollama().ps().models == []
    for route in ("chat", "generate", "show", "pull"):
        assert front.request(f"/api/{route}", {"model": "tiny"}).status == 403


def test_a_stream_is_resumed_and_a_backend_with_only_messages_serves_it(gateway, server):
    with Cutter(server.port) as cutter:
        front = gateway(cutter, main=KEYED["main"] | {"apis": "messages"}, env=KEYED["env"])
        unbroken, _ = chat(front.ollama(), True, [user("long ones")], tools=TOOLS)
        cut, _ = chat(front.ollama(headers={"X-Request-Id": "cut-1500"}), True, [user("long ones")], tools=TOOLS)
    assert (cut, len(cut.tool_calls), cutter.cuts) == (unbroken, 2, 1)


def test_another_engine_serves_it_and_its_failure_reaches_the_client(gateway):
    def answer(body, number):
        return [streamed(0.3, "fi", "ne"), [event({"content": "so"}), DROP]][number]

    with Backend(answer, model="tiny") as backend:
        front = gateway(backend, settings={"timeouts": {"keep_alive": "50ms"}})
        client = front.ollama()
        message, end = chat(client, True, [user("x")], think=False, options={"top_k": 3})
        assert (message.content, end.eval_count) == ("fine", 5)
        assert backend.seen[0].body.items() >= {"top_k": 3, "reasoning_effort": "none"}.items()
        with pytest.raises(ollama.ResponseError, match="failed"):
            chat(client, True, [user("x")])
        assert client.show("tiny").capabilities == ["completion", "tools"]
