"""Gemma 4's grammar and thoughts. A random model knows no syntax, so whatever is valid is the grammar's doing."""

import json
import random

import jsonschema
import llguidance
import pytest
from support.agents import ADD, dress, function, user
from support.conversations import SCHEMAS
from support.servers import CHAT, INSTANT

from tokenmill import LLM, SamplingParams
from tokenmill.text import gemma
from tokenmill.text.grammar.build import build
from tokenmill.text.grammar.rules import AT_START, WantedCall, WantedOutput
from tokenmill.text.grammar.schemas import can_start_with
from tokenmill.text.reply import ReplyParser, ReplyPart, ReplyShape
from tokenmill.text.tools.definitions import read_tool_use
from tokenmill.text.tools.formats import GEMMA4, LFM2

SMALL = {"type": "integer", "minimum": -5, "maximum": 99}
TEXT = {"type": "string"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
# Each has a value that meets it, and one that does not.
VALUES = {
    "text": (TEXT | {"minLength": 2, "maxLength": 4}, '"\\\né', "abcde"),
    "long text": (TEXT | {"minLength": 1, "maxLength": 255}, '<a> <|"| <<tool_call| |>', f"a{gemma.CALL_END}"),
    "pattern": (TEXT | {"pattern": "^[A-C]{2}$"}, "AB", "AD"),
    "number": ({"type": "number", "exclusiveMinimum": 0, "maximum": 2}, 1.5, 0),
    "enum": ({"enum": ["a", "ab", 1, 12, None, {"b": 1, "A": [2]}]}, {"b": 1, "A": [2]}, "b"),
    "typed enum": ({"type": "string", "enum": ["a", None]}, "a", None),
    "types": ({"type": ["string", "integer", "null"], "maxLength": 1, "minimum": 3}, 4, 2),
    "union": ({"anyOf": [SMALL, TEXT, {"type": "array", "items": TEXT}]}, ["a", ""], [1]),
    "array": ({"type": "array", "items": SMALL, "minItems": 2, "maxItems": 3}, [1, -2, 3], [1]),
    "optional": ({"type": "object", "properties": dict.fromkeys("cBa", SMALL)}, {"c": 1, "B": 2}, {"d": 1}),
    "map": ({"type": "object", "additionalProperties": SMALL}, {"x": 1, "a:b": 2}, {"x": "1"}),
    "open": (OK | {"additionalProperties": SMALL}, {"ok": True, "z": 1}, {"ok": 1}),
    "odd keys": (function("", **{"a b": SMALL, "}": SMALL})["function"]["parameters"], {"a b": 1, "}": 2}, {}),
    "recursive": ({"$ref": "#/$defs/tree"}, {"kids": [{}, {"kids": []}]}, {"kids": [1]}),
    "any": ({}, {"a": [None, 1.5, "b", {"c": False}]}, gemma.QUOTE),
}
# Gemma has no spelling of its own for these, so they are written as JSON.
JSON_VALUES = {
    "format": TEXT | {"format": "uuid"},
    "tuple": {"type": "array", "prefixItems": [SMALL, TEXT], "items": False, "minItems": 2},
    "merged": {"allOf": [OK, {"properties": {"n": SMALL}, "required": ["n"]}]},
    "marker": {"const": f"a{gemma.QUOTE}{gemma.CALL_END}"},
    "impossible": {"type": "object", "properties": {"n": SMALL | {"minimum": 100}}},
}
ROOTS = dict(SCHEMAS)
for name, value in ({name: case[0] for name, case in VALUES.items()} | JSON_VALUES).items():
    ROOTS[name] = function("", v=value)["function"]["parameters"] | {"$defs": {"tree": TREE}}


def grammar_of(schema, form=GEMMA4, strict=True):
    call = WantedCall(name="f", schema=json.dumps(schema), field="tools[0]", strict=strict)
    layout = (form.first, form.between, form.last)
    wanted = WantedOutput(None, [call], form.body, layout, required=True, parallel=False, first_space=False)
    return build(wanted, lambda _: None)


def random_walk(source, rng):
    """A reply that the grammar allows, and that leans towards closing whatever is open."""
    tokenizer = llguidance.LLTokenizer("byte")
    matcher = llguidance.LLMatcher(tokenizer, source, log_level=0)
    matcher.consume_tokens(list(AT_START))
    reply = b""
    while not matcher.is_accepting():
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
        assert allowed, (reply, matcher.get_error())
        assert len(reply) < 20_000
        # A number beyond a float's range is refused in every format.
        if reply[-1:].isdigit():
            allowed = [byte for byte in allowed if byte not in b"eE"] or allowed
        closers = [each for each in (gemma.QUOTE.encode(), b'"', b",", b"}", b"]") if each[0] in allowed]
        piece = rng.choice(closers) if closers and rng.random() < 0.4 else bytes([rng.choice(allowed)])
        piece = piece[: max(1, matcher.validate_tokens(list(piece)))]
        matcher.consume_tokens(list(piece))
        reply += piece
    return reply.decode()


@pytest.mark.parametrize("name", VALUES)
def test_the_grammar_takes_a_valid_value_as_the_template_spells_it_and_no_invalid_one(name):
    source = grammar_of(ROOTS[name]).source
    _, valid, invalid = VALUES[name]
    taken = [can_start_with(source, "0:" + GEMMA4.spell([("f", {"v": value})])) for value in (valid, invalid)]
    assert taken == [True, False]


@pytest.mark.parametrize("name", ROOTS)
@pytest.mark.parametrize("form", [GEMMA4, LFM2], ids=lambda form: form.name)
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(form, name):
    schema = ROOTS[name]
    grammar = grammar_of(schema, form, strict=name not in SCHEMAS)
    tools = read_tool_use([function("f", strict=True)], None).allowed
    rng = random.Random(name)
    for _ in range(12):
        reply = random_walk(grammar.source, rng)
        parser = ReplyParser(ReplyShape(format=form, tools=tools, constrained=True))
        events = parser.feed(reply) + parser.finish(False)
        assert (events[0], events[-1][0]) == ((ReplyPart.CALL, "f"), ReplyPart.FINISHED), reply
        arguments = json.loads("".join(text for _, text in events[1:]))
        if not grammar.unenforced:
            jsonschema.validate(arguments, schema)


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return dress(tiny, tmp_path_factory.mktemp("gemma"), "gemma4_v10")


@pytest.mark.parametrize("after_result", [False, True])
@pytest.mark.parametrize("thinks", [False, True])
def test_a_thought_comes_before_a_constrained_answer(folder, thinks, after_result):
    llm = LLM(folder)
    messages = [user("Go.")]
    if after_result:
        call = {"id": "1", "function": {"name": "add", "arguments": "{}"}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "3", "tool_call_id": "1"}]
    eager_to_think = {llm.tokenize(gemma.CHANNEL_START)[-1]: 50.0, llm.tokenize("~")[-1]: 100.0}
    params = SamplingParams(
        structured_outputs={"json": OK}, thinking_token_budget=20 * thinks, logit_bias=eager_to_think, seed=1
    )
    [reply] = llm.chat(messages, params, chat_template_kwargs={"enable_thinking": thinks}, progress=False)
    assert list(json.loads(reply.text)) == ["ok"]
    assert (reply.choices[0].reasoning or "").startswith("~") == thinks


@pytest.mark.slow
def test_only_gemmas_own_tokens_are_markers_and_a_results_token_ends_the_reply(folder, serve):
    llm = LLM(folder)
    quoted = f"Write {gemma.QUOTE} and {gemma.CALL_END}, not {gemma.CHANNEL_END}."
    as_text = [token for character in quoted for token in llm.tokenize(character)[1:]]
    head = llm.tokenize(f"{gemma.call_head('note')}text:{gemma.QUOTE}")[1:]
    tail = llm.tokenize(f"{gemma.QUOTE}}}{gemma.CALL_END}{gemma.RESULT_START}response:note")[1:]
    server = serve(*INSTANT, model=folder, script=[{"tokens": as_text + head + as_text + tail}])
    body = {"messages": [user("Go.")], "tools": [ADD, function("note", text=TEXT)]}
    [choice] = server.request(CHAT, body).json["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (quoted, "tool_calls")
    assert json.loads(call["function"]["arguments"]) == {"text": quoted}
