"""A random model knows no syntax, so whatever is valid in its replies is the grammar's doing."""

import itertools
import json
import re
import threading
from functools import partial
from types import SimpleNamespace

import jsonschema
import pytest
from support import agents
from support.agents import ADD, FORMATS, dress, function, user
from support.checkpoints import EOS

from tokenmill import LLM, InvalidRequestError, SamplingParams
from tokenmill.engine import grammar_compiler as guides
from tokenmill.frontend.grammar_checker import GrammarChecker, NotBuilt
from tokenmill.frontend.input_processor import process_request
from tokenmill.params import RawPrompt
from tokenmill.text.grammar.endings import WRAP_UP
from tokenmill.text.grammar.matcher import CompiledGrammar, GrammarMatcher
from tokenmill.text.grammar.rules import WantedCall, WantedOutput
from tokenmill.text.grammar.schemas import can_start_with
from tokenmill.text.grammar.vocabulary import GrammarVocabulary

SHORT = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -5, "maximum": 99}
PROPERTIES = {
    "name": SHORT,
    "age": {"anyOf": [SMALL, {"type": "null"}]},
    "tags": {"type": "array", "items": {"enum": ["a", "żó"]}, "maxItems": 3, "uniqueItems": False},
    "code": {"type": ["string", "null"], "pattern": "^[A-C]{2}-\\d$"},
    "mode": {"enum": ["on", "1"]},
    "point": {"$ref": "#/$defs/point"},
}
POINT = {"type": "object", "properties": {"x": SMALL, "ok": {"type": "boolean"}}, "required": ["x"]}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "$defs": {"point": POINT}}
RECORD = {"type": "function", "function": {"name": "record", "parameters": SCHEMA, "strict": True}}
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
ASK = [user("Write a poem.")]


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, speculate="off")


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    """Its prompt opens a thought, whose tags take several tokens."""
    return LLM(dress(tiny, tmp_path_factory.mktemp("thinker"), "qwen3_thinking_2507", tokens=([], [])))


def ask(llm, constraint=None, messages=ASK, tools=None, tool_choice=None, **fields):
    params = SamplingParams(**{"structured_outputs": constraint, "n": 6, "seed": 1, "max_tokens": 900} | fields)
    return llm.chat(messages, params, tools=tools, tool_choice=tool_choice, progress=False)[0].choices


def token(llm, text):
    return llm.tokenize(text)[-1]


@pytest.mark.parametrize("model", ["tiny", "tiny_sentencepiece"])
@pytest.mark.parametrize(
    ("constraint", "check"),
    [
        ({"json": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
        ({"json": json.dumps(SMALL)}, lambda text: -5 <= int(text) <= 99),
        ({"regex": r"^ \d{2}/[a-c]é$"}, re.compile(" [0-9]{2}/[a-c]é").fullmatch),
        ({"choice": ["yes", 'no "way"', "yes, 鬱"]}, ["yes", 'no "way"', "yes, 鬱"].__contains__),
        ({"grammar": 'start: "(" start ")" | "x" | "y"'}, re.compile(r"\(*[xy]\)*").fullmatch),
        ({"grammar": 'root ::= "a" d d\nd ::= [0-3]'}, re.compile("a[0-3]{2}").fullmatch),
        ({"grammar": 'root ::= w "b"\nw ::= [ab]{1,3}'}, re.compile("[ab]{1,3}b").fullmatch),
    ],
    ids=["schema", "schema as text", "regex", "choice", "lark", "gbnf", "greedy gbnf"],
)
def test_every_reply_meets_its_constraint(model, request, constraint, check):
    choices = ask(LLM(request.getfixturevalue(model)), constraint, temperature=3)
    assert [(bool(check(choice.text)), choice.finish_reason) for choice in choices] == [(True, "stop")] * 6
    assert len({choice.text for choice in choices}) > 1


def test_a_json_object_is_any_object(llm):
    bias = {token(llm, '"'): 5.0, token(llm, "}"): 3.0}
    assert all(isinstance(json.loads(choice.text), dict) for choice in ask(llm, {"json_object": True}, logit_bias=bias))


def test_a_model_that_loves_blanks_still_ends_its_json(llm):
    for choice in ask(llm, {"json": OK}, logit_bias={token(llm, " "): 100.0, token(llm, "\n"): 100.0}, max_tokens=64):
        assert (list(json.loads(choice.text)), choice.finish_reason) == (["ok"], "stop")


def test_a_reply_that_is_cut_short_says_so(llm):
    assert {choice.finish_reason for choice in ask(llm, {"json": SCHEMA}, max_tokens=9)} == {"length"}


@pytest.mark.parametrize("speculate", ["ngram", "itself"])
def test_batching_preemption_and_drafts_leave_constrained_tokens_as_they_are(tiny, llm, speculate, monkeypatch):
    monkeypatch.setattr("tokenmill.scheduler.speculation.SpeculationBudget.price", lambda *_: 0)
    rows = {"type": "array", "items": {"const": {"key": "some value"}}, "minItems": 6, "maxItems": 6}
    constraints = [{"json": rows}, None, {"json": SCHEMA}, {"grammar": 'start: w "!"\nw[max_tokens=30]: /(ab)+/'}]
    params = [SamplingParams(structured_outputs=each, seed=3, max_tokens=200, logprobs=1) for each in constraints]
    alone = [llm.generate("go", each, progress=False)[0].choices for each in params]
    busy = LLM(
        tiny,
        speculate=str(tiny) if speculate == "itself" else speculate,
        kv_cache_memory_bytes=2**16 * (1 + (speculate == "itself")),
    )
    together = busy.generate(["go"] * 4, params, progress=False)
    assert [completion.choices for completion in together] == alone
    assert sum(completion.timeline.preemptions for completion in together)
    [drafted] = busy.generate("go", params[0], progress=False)
    assert (drafted.choices, drafted.timeline.accepted_tokens > 5) == (alone[0], True)


@pytest.mark.parametrize("name", FORMATS)
class TestEveryFormat:
    @pytest.fixture
    def model(self, tiny, tmp_path, name):
        return LLM(dress(tiny, tmp_path, name), max_model_len=4096)

    def test_a_named_tool_is_called_once_with_valid_arguments(self, model):
        named = {"type": "function", "function": {"name": "record"}}
        for choice in ask(model, tools=[ADD, RECORD], tool_choice=named, thinking_token_budget=5):
            [call] = choice.tool_calls
            assert (call.name, choice.text, choice.finish_reason) == ("record", "", "tool_calls")
            jsonschema.validate(json.loads(call.arguments), SCHEMA)

    def test_required_gives_only_calls(self, model):
        tools = [function("one", x=SMALL), function("one_more")]
        choices = ask(model, tools=tools, tool_choice="required", thinking_token_budget=5, n=16, temperature=5)
        assert {(choice.text, choice.finish_reason) for choice in choices} == {("", "tool_calls")}
        calls = {(call.name, *json.loads(call.arguments)) for choice in choices for call in choice.tool_calls}
        assert calls == {("one", "x"), ("one_more",)}
        assert max(len(choice.tool_calls) for choice in choices) > 1

    def test_a_schema_leaves_room_for_a_call(self, model):
        choices = ask(
            model, {"json": OK}, tools=[function("one", x=SMALL)], thinking_token_budget=5, n=64, temperature=99
        )
        assert all(bool(choice.tool_calls) != bool(choice.text) for choice in choices)
        assert {tuple(json.loads(choice.text)) for choice in choices if choice.text} == {("ok",)}
        assert any(choice.tool_calls for choice in choices)

    def test_a_strict_call_that_the_model_chose_is_valid(self, model, monkeypatch):
        form = model._model.template.dialect.format
        spelled = form.spell([("record", {"name": "?"})])
        first_argument = {"xml": "parameter=", "gemma": "name:", "python": "name="}.get(form.body, '{"name": "?')
        head = spelled[: spelled.index(first_argument)]
        _begin_replies_with(model, "Sure.\n" * (form.name != "llama3_json") + head, monkeypatch)
        for choice in ask(
            model, tools=[ADD, RECORD], max_tokens=350, ignore_eos=True, logit_bias={token(model, "}"): 3.0}
        ):
            jsonschema.validate(json.loads(choice.tool_calls[0].arguments), SCHEMA)


def _begin_replies_with(llm, text, monkeypatch):
    """Stands in for a model's own wish, within whatever the guide allows."""
    wished, begin = llm.tokenize(text)[1:], GrammarMatcher.begin

    def wish(guide):
        begin(guide)
        if guide._num_tokens < len(wished):
            wanted, allowed = 1 << wished[guide._num_tokens], guide.masks[0]
            assert allowed is None or int.from_bytes(allowed, "little") & wanted
            guide.masks[0] = wanted.to_bytes(64, "little")

    monkeypatch.setattr(GrammarMatcher, "begin", wish)
    monkeypatch.setattr(GrammarMatcher, "extend", lambda *_: False)


@pytest.mark.parametrize("budget", [0, 12])
def test_a_thought_is_free_until_its_budget_and_the_answer_is_then_constrained(thinker, budget):
    params = SamplingParams(
        structured_outputs={"json": OK}, thinking_token_budget=budget, seed=2, logit_bias={1: 100.0}
    )
    [reply] = thinker.chat(ASK, params, progress=False)
    assert list(json.loads(reply.text)) == ["ok"]
    ending = f"\n\n{WRAP_UP}\n</think>" if budget else "\n</think>"
    assert reply.usage.reasoning_tokens == budget + len(thinker.tokenize(ending)) - 1
    assert bool(reply.choices[0].reasoning) == bool(budget)


def test_drafts_do_not_overrun_a_budget(thinker, monkeypatch):
    monkeypatch.setattr("tokenmill.scheduler.speculation.SpeculationBudget.price", lambda *_: 0)
    params = SamplingParams(thinking_token_budget=40, max_tokens=120, logit_bias={token(thinker, "~"): 100.0})
    [reply] = thinker.chat(ASK, params, progress=False)
    assert (reply.choices[0].reasoning, reply.timeline.accepted_tokens > 10) == ("~" * 40 + f"\n\n{WRAP_UP}", True)


def test_a_token_that_ends_the_thought_cannot_also_break_the_grammar(tiny, tmp_path, monkeypatch):
    llm = LLM(dress(tiny, tmp_path, "qwen3_thinking_2507", tokens=([], [">x", ">\n{"])))
    _begin_replies_with(llm, "hm</think", monkeypatch)
    bias = {token(llm, ">x"): 100.0, token(llm, ">\n{"): 50.0}
    for choice in ask(llm, {"json": OK}, logit_bias=bias):
        assert (choice.reasoning, list(json.loads(choice.text))) == ("hm", ["ok"])


def test_none_prevents_the_calls_first_token(tiny, tmp_path):
    llm = LLM(dress(tiny, tmp_path, "qwen2_5"))
    marker = token(llm, "<tool_call>")
    for choice, expected in (("auto", True), ("none", False)):
        choices = ask(llm, tools=[ADD], tool_choice=choice, logit_bias={marker: 100.0}, max_tokens=3)
        assert {marker in each.token_ids for each in choices} == {expected}


def test_other_streams_go_on_while_a_grammar_compiles(llm, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(guides, "CompiledGrammar", lambda *arguments: release.wait() and CompiledGrammar(*arguments))
    slow, found = llm.stream("a", SamplingParams(structured_outputs={"choice": ["x"]})), []
    waiting = threading.Thread(target=lambda: found.extend(slow))
    waiting.start()
    try:
        while not llm._engine._core._intake.num_requests:
            waiting.join(0.001)
        assert llm.generate("b", SamplingParams(max_tokens=20, ignore_eos=True))[0].usage.completion_tokens == 20
        assert not found
    finally:
        release.set()
        waiting.join()
    assert "".join(delta.text for delta in found) == "x"


def _holding(**properties):
    return {"type": "object", "properties": {"fine": SHORT, **properties}, "required": list(properties)}


TREE = {"type": "object", "properties": {"child": {"$ref": "#/$defs/tree"}, "z": {"type": "array", "contains": {}}}}


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        (
            _holding(a={"type": "array", "items": _holding(b={"type": "array", "uniqueItems": True})}),
            "properties.a.items.properties.b.uniqueItems",
        ),
        (_holding(a={"type": "string", "minLength": 1, "pattern": "(?=a)b"}), "properties.a.pattern"),
        (_holding(a={"anyOf": [SMALL, {"type": "string", "format": "colour"}]}), "properties.a.anyOf[1].format"),
        (_holding(a={"oneOf": [SHORT, {"type": "string"}]}), "properties.a.oneOf"),
        (
            _holding(a={"oneOf": [OK, OK | {"properties": {"ok": {}, "y": {}}, "required": ["ok", "y"]}]}),
            "properties.a.oneOf",
        ),
        (_holding(a={"const": 1234567890123456789}), "properties.a.const"),
        (_holding(a={"$ref": "#/$defs/none"}), "properties.a.$ref"),
        (_holding(a={"$ref": "file:///schema.json"}), "properties.a.$ref"),
        (_holding(a={"type": "strin"}), "properties.a.type"),
        (_holding(a={"type": "integer", "minimum": 3, "maximum": 1}), "properties.a.maximum"),
        (_holding(a={"$ref": "#/$defs/tree"}) | {"$defs": {"tree": TREE}}, "$defs.tree.properties.z.contains"),
        (_holding() | {"not": {}, "x-guidance": {"lenient": True}}, "not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_path_and_keyword(llm, schema, path):
    with pytest.raises(InvalidRequestError, match=f"the keyword {re.escape(path.split('.')[-1])}: .") as caught:
        ask(llm, {"json": schema})
    assert caught.value.param == f"structured_outputs.json.{path}"
    tool = {"type": "function", "function": {"name": "odd", "parameters": schema, "strict": True}}
    with pytest.raises(InvalidRequestError, match="strict tool odd cannot be enforced") as caught:
        ask(llm, tools=[ADD, tool], max_tokens=1)
    assert caught.value.param == f"tools[1].function.parameters.{path}"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder"])
def test_a_forced_tool_that_is_not_strict_is_called_even_if_its_schema_cannot_be_enforced(tiny, tmp_path, name):
    llm = LLM(dress(tiny, tmp_path, name))
    tool = function("odd", a={"type": "array", "items": SMALL, "maxItems": 2, "uniqueItems": True})
    bias = {token(llm, "}"): 100.0, token(llm, "/"): 50.0}
    choices = ask(
        llm,
        tools=[tool],
        tool_choice={"type": "function", "function": {"name": "odd"}},
        logit_bias=bias,
        thinking_token_budget=0,
    )
    assert {(choice.tool_calls[0].name, choice.finish_reason) for choice in choices} == {("odd", "tool_calls")}


@pytest.mark.parametrize(
    ("value", "keyword"),
    [
        ({"type": "string", "format": "date"}, "format"),
        ({"anyOf": [SHORT, SMALL]}, "anyOf"),
        ({"maxLength": 1}, "type"),
    ],
)
def test_what_bare_xml_text_cannot_hold_to_is_refused(tiny, tmp_path, value, keyword):
    with pytest.raises(InvalidRequestError, match=rf"properties\.a\.{keyword}: strict tool odd .* XML"):
        ask(LLM(dress(tiny, tmp_path, "qwen3_coder")), tools=[agents.function("odd", strict=True, a=value)])


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"regex": "(a"}, "regex: cannot be enforced"),
        ({"grammar": "start: missing"}, "grammar: cannot be enforced.*missing"),
        ({"json": "{"}, "json: is not valid"),
        ({"choice": []}, "choice should be a list"),
        ({"regex": "a", "choice": ["a"]}, "one of"),
        ({"structural_tag": "x"}, "not structural_tag"),
        ({"grammar": "start: a0\n" + "".join(f'a{i}: "a" a{i + 1}\n' for i in range(50_000)) + 'a50000: "b"'}, "stack"),
        ({"regex": "a?" * 100_000}, "too complex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_and_harms_nothing(llm, constraint, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        ask(llm, constraint)
    assert ask(llm, {"choice": [reason]}, n=1)[0].text == reason


@pytest.mark.parametrize("field", [{"ignore_eos": True}, {"min_tokens": 5}], ids=str)
def test_a_length_that_a_grammar_could_contradict_is_refused(llm, field):
    with pytest.raises(InvalidRequestError, match=next(iter(field))):
        ask(llm, {"choice": ["a"]}, **field)


def test_a_grammar_that_fails_midway_is_an_error_and_not_an_end(llm):
    with pytest.raises(InvalidRequestError, match="could not be held to its grammar"):
        ask(llm, {"grammar": 'start: "a" endless\nendless: endless "b"'})


def test_strict_xml_calls_of_ordinary_schemas_are_valid(tiny, tmp_path):
    llm = LLM(dress(tiny, tmp_path, "qwen3_coder"))
    node = function(
        "",
        either={"anyOf": [{"const": "a", "type": "string"}, {"const": "b", "type": "string"}]},
        typed={"type": "string", "enum": ["a", None]},
        tags={"const": ["a</parameter></function>b"]},
    )["function"]["parameters"]
    schema = {"$ref": "#/$defs/node", "$defs": {"node": node}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    for choice in ask(llm, tools=[tool], tool_choice={"type": "function", "function": {"name": "f"}}, temperature=5):
        jsonschema.validate(json.loads(choice.tool_calls[0].arguments), schema)


def test_a_strict_tools_tag_can_be_mentioned(tiny, tmp_path, monkeypatch):
    llm, text = LLM(dress(tiny, tmp_path, "qwen3_coder")), "The tag `<function=record>` starts it"
    _begin_replies_with(llm, text, monkeypatch)
    assert ask(llm, tools=[RECORD], n=1, max_tokens=len(text))[0].text.startswith(text)


def test_an_answer_after_a_thought_keeps_its_own_newlines(thinker):
    choices = ask(thinker, {"choice": ["\nA", " B"]}, thinking_token_budget=3, temperature=50, n=16)
    assert {choice.text for choice in choices} == {"\nA", " B"}


def _guide(llm, grammar):
    params = SamplingParams(structured_outputs={"grammar": grammar})
    rules = process_request(llm._model, RawPrompt("a"), params).engine_request.rules
    return GrammarMatcher(CompiledGrammar(rules, GrammarVocabulary(llm._model.engine_config.lexicon)))


def test_a_draft_that_leads_nowhere_is_dropped_and_harms_nothing(llm):
    guide = _guide(llm, 'start: "x" "y" ("z" | "a" endless)\nendless: endless "b"')
    x, y, z, a = (token(llm, letter) for letter in "xyza")
    guide.begin()
    assert [guide.extend(draft) for draft in (x, y, a)] == [True, True, False]
    assert (guide.accept([x, y, z]), guide.fault) == (3, "")
    guide.begin()
    assert int.from_bytes(guide.masks[0], "little") == 1 << EOS


def test_a_grammar_that_is_slow_for_long_is_given_up(llm, monkeypatch):
    guide, clock = _guide(llm, "start: /a+/"), itertools.count(step=0.1)
    monkeypatch.setattr("tokenmill.text.grammar.matcher.time", SimpleNamespace(thread_time=lambda: next(clock)))
    faults = [guide.begin() or guide.fault for _ in range(10)]
    assert (faults[4], "hold up other requests" in faults[-1]) == ("", True)


def test_a_known_grammar_does_not_wait_for_the_checker(llm):
    order = partial(process_request, llm._model, RawPrompt("a"), SamplingParams(structured_outputs={"regex": "known"}))
    with pytest.raises(NotBuilt):
        order(may_wait=False)
    assert order().engine_request.rules == order(may_wait=False).engine_request.rules


def test_a_forced_tool_whose_schema_crashes_the_checker_gets_any_object():
    chain = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(20_000)} | {"d20000": {}}
    call = WantedCall("f", json.dumps({"$ref": "#/$defs/d0", "$defs": chain}), "tools[0]", strict=False)
    wanted = WantedOutput(None, [call], "arguments", ("", "", ""), True, False, False)
    assert can_start_with(GrammarChecker().build(wanted, b"").source, '0:{"name": "f", "arguments": {"any": 1}}')
