"""The one parser of thoughts and tool calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agents import function, hermes
from support.replies import THINK, parse_reply, read_reply

from tokenmill.text import gemma, reply
from tokenmill.text.reply import ReplyParser, ReplyPart, ReplyShape, Tags
from tokenmill.text.tools import formats
from tokenmill.text.tools.definitions import read_tool_use

CHANNEL = Tags(*gemma.THOUGHT)
ALL = [form for form in (*formats.FORMATS.values(), formats.OLD_MISTRAL) if form is not formats.HARMONY]
INTEGERS = {"type": "array", "items": {"type": "integer"}}
TYPED = function(
    "typed",
    code={"type": "string"},
    n={"anyOf": [{"type": "integer"}, {"type": "null"}]},
    xs=INTEGERS,
    body={"$ref": "#/$defs/text"},
    flag={"type": "boolean"},
    note={"type": ["string", "null"]},
    deep={"type": "object", "properties": {"xs": INTEGERS, "id": {"type": "string"}}},
    level={"enum": ["1", "2"]},
)
TYPED["function"]["parameters"]["$defs"] = {"text": {"type": "string"}}
TOOLS = read_tool_use([function("f"), function("exact", strict=True), TYPED], None).allowed


def read(pieces, form=formats.HERMES, **options):
    return read_reply(pieces, form, TOOLS, **options)


def parse(text, form=formats.HERMES, unparsed=0, **options):
    found, num_unparsed = parse_reply(text, form, TOOLS, **options)
    assert num_unparsed == unparsed
    return found


@pytest.mark.parametrize("form", ALL, ids=lambda form: f"{form.name}-{form.body}")
class TestEveryFormat:
    @pytest.mark.parametrize(
        "arguments", [{}, {"n": 7}, {"a": {"b": [True]}}, {"s": 'São Tomé "}]</tool_call>\\\n\t```'}], ids=str
    )
    def test_a_call_is_the_same_at_every_split(self, form, arguments):
        assert parse(form.spell([("f", arguments)]), form) == [("f", arguments)]

    def test_parallel_calls_follow_a_thought_and_text(self, form):
        calls = [("f", {"n": 1}), ("f", {"n": 2}), ("exact", {})]
        text = f"<think>\nhm\n</think>\n\nOne moment.\n{form.spell(calls)}\n"
        # Gemma's template has no newline of its own before a call.
        said = "One moment.\n" if form is formats.GEMMA4 else "One moment."
        assert parse(text, form) == [("thought", "hm"), ("text", said), *calls]

    @pytest.mark.parametrize("cut", [False, True])
    def test_half_a_call_is_never_finished_and_never_lost(self, form, cut):
        text = form.spell([("f", {"a": {"b": "c"}, "d": 1})])
        whole_at = len(text) - len(form.last)
        for end in range(1, len(text)):
            found, _ = read([text[:end]], form, cut=cut)
            # A JSON call lacks nothing but its own last brace, if the model ends its reply after the arguments.
            lacks_only_a_brace = form.body in ("arguments", "parameters") and end == whole_at - 1 and not cut
            if end >= whole_at or lacks_only_a_brace:
                assert found == [("f", {"a": {"b": "c"}, "d": 1})]
                continue
            *begun, rest = found
            assert rest == ("text", text[:end])
            for state, arguments in begun:
                assert state == ("cut" if cut else "malformed")
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)

    def test_a_call_to_an_unknown_tool_is_text(self, form):
        text = form.spell([("other", {"n": 1})])
        found, unparsed = read(text, form)
        assert (found, bool(unparsed)) == ([("text", text)], form is not formats.LLAMA)

    def test_a_call_that_ends_an_unclosed_thought_counts(self, form):
        text = f"<think>I will add.\n{form.spell([('f', {'n': 1})])}"
        assert parse(text, form) == [("thought", "I will add."), ("f", {"n": 1})]
        assert parse(text, form, cut=True) == [("thought", text.removeprefix("<think>"))]

    @pytest.mark.parametrize(
        "frame", ["```xml\n{}\n```\nThat is how.", "~~~\n{}\n~~~\nSo.", "So:\n````\n```\n{}\n````"]
    )
    def test_a_call_in_a_code_fence_is_text(self, form, frame):
        text = frame.format(form.spell([("f", {"n": 1})]))
        assert parse(text, form) == [("text", text)]

    def test_a_call_that_is_only_considered_stays_in_the_thought(self, form):
        thought = f"Maybe\n{form.spell([('f', {})])}\nor not."
        assert parse(f"<think>{thought}</think>No.", form) == [("thought", thought), ("text", "No.")]

    def test_a_thought_after_a_call_is_a_thought(self, form):
        call = form.spell([("f", {"n": 1})])
        found = parse(f"{call}\n<think>Private.</think>\n{call}", form)
        assert found == [("f", {"n": 1}), ("thought", "Private."), ("f", {"n": 1})]

    def test_a_value_that_is_left_open_spares_a_later_thought_and_call(self, form):
        broken = form.spell([("f", {"s": "open"})]).replace('open"', "open").replace("\n</parameter>\n</function>", "")
        broken = broken.replace('open<|"|>', "open")
        text = f"{broken}\n<think>Private.</think>\n{form.spell([('f', {'n': 1})])}"
        found = parse(text, form, unparsed=1)
        assert found[0][0] == "malformed"
        assert found[1:] == [("text", broken), ("thought", "Private."), ("f", {"n": 1})]

    @settings(max_examples=150)
    @given(data=st.data())
    def test_any_markup_is_the_same_whole_and_by_character(self, form, data):
        call = form.spell([("f", {"k": "v"})])
        cuts = st.integers(0, len(call))
        words = [call, *THINK, "`", "```", "~~~", "\n", " ", "a", '"', "\\", "{", "}", "[", "]", ";", *form.markers]
        parts = st.sampled_from(words) | st.builds(lambda a, b: call[a:b], cuts, cuts)
        text = "".join(data.draw(st.lists(parts, max_size=8)))
        options = {name: data.draw(st.booleans()) for name in ("opened", "cut", "constrained")}
        assert read(text, form, **options) == read([text], form, **options)


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("a\n\nb\n</think>\n\n4\n", True, [("thought", "a\n\nb"), ("text", "4\n")]),
        ("\n<think>\na\n</think>\n\n  4", False, [("thought", "a"), ("text", "  4")]),
        ("<think>\n\n</think>\n\n4", False, [("text", "4")]),
        ("  4", False, [("text", "  4")]),
        ("use <think> here </think> too", False, [("text", "use <think> here </think> too")]),
        ("<think>\na\n</think>\n\n4", True, [("thought", "a"), ("text", "4")]),
        ("a\n</think>\n\n</think>\n\n4", True, [("thought", "a"), ("text", "4")]),
        ("a</think>\n<think>\nb\n</think>\n\n4", True, [("thought", "ab"), ("text", "4")]),
        ("<thi", False, [("text", "<thi")]),
        ("a </thi", True, [("thought", "a </thi")]),
    ],
)
@pytest.mark.parametrize("form", [None, formats.HERMES], ids=["plain", "tools"])
def test_thought_and_answer_land_in_their_own_fields(form, text, opened, expected):
    assert parse(text, form, opened=opened) == expected


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"n": 1}, "name": "f"}',
        '{"name":"f","parameters":{"n":1},"id":7}',
        '{"name": "f", "arguments": "{\\"n\\": 1}"}',
        '[ {\n  "type": "function", "name": "f", "arguments": {"n": 1}\n} ]',
    ],
)
def test_the_ways_in_which_models_bend_json_calls_are_read(body):
    assert parse(f"<tool_call>{body}</tool_call>") == [("f", {"n": 1})]


def test_a_bare_newline_in_a_string_is_escaped():
    assert parse('<tool_call>{"name": "f", "arguments": {"s": "a\nb"}}') == [("f", {"s": "a\nb"})]


@pytest.mark.parametrize(
    "arguments", ["{n: one}}", '{"n": NaN}}', '{"n": 1 "m": 2}}', '{"n": "\\ud800"}}', '{"n": [1}}}']
)
def test_invalid_arguments_come_back_as_text_and_spare_the_next_call(arguments):
    bad = f'<tool_call>{{"name": "f", "arguments": {arguments}</tool_call>'
    found = parse(f"{bad}\n{hermes('f', n=2)}", unparsed=1)
    assert [found[0][0], *found[1:]] == ["malformed", ("text", bad), ("f", {"n": 2})]


@pytest.mark.parametrize(
    "body", ['{"arguments": {}, "name": "exact"}', '{"name": "exact"}', '{"name": "\\u0065xact", "arguments": {}}']
)
def test_a_strict_call_that_went_round_its_grammar_is_text(body):
    assert parse(f"<tool_call>{body}", unparsed=1) == [("text", f"<tool_call>{body}")]


def test_mentioned_markers_are_text_and_a_stray_quote_hides_no_call():
    mention = "Write `<tool_call>` or <tool_call> and a ` then"
    assert parse(f"{mention} {hermes('f')}") == [("text", mention), ("f", {})]
    assert parse(f"a\n{hermes('f')}\nb") == [("text", "a"), ("f", {}), ("text", "\nb")]


def test_llamas_json_answer_is_not_a_call():
    for text in ('{"name": "f", "age": 3}', '{"city": "f"}', 'Like\n{"name": "f", "parameters": {}}\nthis.'):
        assert parse(text, formats.LLAMA) == [("text", text)]
    assert parse('<|python_tag|>{"name": "f", "parameters": {}}', formats.LLAMA) == [("f", {})]


def test_markup_inside_a_constrained_answer_is_text():
    text = json.dumps({"how": "<tool_call>\n<function=f>\n</function>"}).replace("\\n", "")
    assert parse(text, formats.QWEN3_CODER, constrained=True) == [("text", text)]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("code", "007", "007"),
        ("code", "true", "true"),
        ("code", "", ""),
        ("n", "3", 3),
        ("n", "None", None),
        ("n", "many", "many"),
        ("xs", "[1,2]", [1, 2]),
        ("body", "    return [1]\n", "    return [1]\n"),
        ("body", "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ("flag", "True", True),
        ("note", "12", "12"),
        ("note", "null", None),
        ("deep", '{"xs": ["1", 2], "id": "3"}', {"xs": [1, 2], "id": "3"}),
        ("level", "1", "1"),
    ],
)
def test_an_xml_argument_takes_its_type_from_the_schema(key, text, value):
    call = f"<function=typed>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
    [(_, arguments)] = parse(call, formats.QWEN3_CODER)
    assert json.dumps(arguments) == json.dumps({key: value})


@pytest.mark.parametrize(
    "form", [formats.HERMES, formats.QWEN3_CODER, formats.MISTRAL, formats.GEMMA4, formats.LFM2], ids=lambda f: f.name
)
def test_arguments_are_passed_on_before_the_call_ends(form):
    text = form.spell([("typed", {"code": "first second"})])
    events = ReplyParser(ReplyShape(format=form, tools=TOOLS)).feed(text[: text.index(" second")])
    assert events == [(ReplyPart.CALL, "typed"), (ReplyPart.ARGUMENTS, '{"code": "first')]


@pytest.mark.parametrize("rest", ['"values": {"n": 1}', '"n": 1', '"arguments": {"n": 1}, "m": 2'])
def test_a_call_with_arguments_in_the_wrong_place_is_not_run_without_them(rest):
    text = f'<tool_call>{{"name": "f", {rest}}}</tool_call>'
    *begun, last = parse(text, unparsed=1)
    assert (last, [state for state, _ in begun]) == (("text", text), ["malformed"] * ("arguments" in rest))


@pytest.mark.parametrize(
    "body",
    [
        "<parameter=code>\na <function>\n<parameter=body>\nb\n</parameter>\n",
        "<parameter=code>\na\n</parameter>\n<parameter=code>\nb\n</parameter>\n",
        "<parameter=code>\na\n</function>\n</tool_call>\nSo:\n<parameter=code>\nb\n</parameter>\n",
    ],
)
def test_an_xml_value_that_was_left_open_does_not_swallow_what_follows(body):
    text = f"<tool_call>\n<function=typed>\n{body}</function>\n</tool_call>"
    found = parse(text, formats.QWEN3_CODER, unparsed=1)
    assert (found[0][0], found[1:]) == ("malformed", [("text", text)])


def test_an_example_inside_a_rejected_call_is_not_a_call():
    text = formats.QWEN3_CODER.spell([("other", {"doc": f"Write\n{formats.QWEN3_CODER.spell([('f', {})])}\nto call."})])
    assert parse(text, formats.QWEN3_CODER, unparsed=1) == [("text", text)]


def test_an_open_string_in_a_thought_does_not_hold_up_the_answer():
    parser = ReplyParser(ReplyShape(THINK, True, formats.HERMES, TOOLS))
    thought = '<tool_call>{"name": "f", "arguments": {"a": "'
    assert parser.feed(f"{thought}</think>Four") == [(ReplyPart.THOUGHT, thought), (ReplyPart.TEXT, "Four")]


def test_calls_that_were_held_back_in_vain_are_read_once(monkeypatch):
    begun, begin = [], reply._Calls.begin
    monkeypatch.setattr(reply._Calls, "begin", lambda *arguments: begun.append(begin(*arguments)))
    text = hermes("f") * 50
    assert (read([text], opened=True, cut=True), len(begun)) == (([("thought", text)], 0), 50)


@pytest.mark.parametrize("form", [formats.HERMES, formats.QWEN3_CODER], ids=lambda form: form.name)
def test_a_call_after_a_failed_one_counts_though_text_follows(form):
    failed = form.spell([("other", {"n": 1})])
    found = parse(f"{failed}\n{form.spell([('f', {})])}\nDone.", form, unparsed=1)
    assert found == [("text", failed), ("f", {}), ("text", "\nDone.")]


@pytest.mark.parametrize("form", [formats.HERMES, formats.QWEN3_CODER], ids=lambda form: form.name)
def test_a_repeated_call_tag_is_not_text(form):
    assert parse(f"<tool_call>\n{form.spell([('f', {})])}\n</tool_call>", form) == [("f", {})]


def test_granite_may_spell_its_marker_without_bars():
    assert parse('<tool_call>[{"name": "f", "arguments": {}}]', formats.GRANITE) == [("f", {})]


def parse_gemma(text, form=formats.GEMMA4, **options):
    """A § stands for the quote token."""
    return parse(text.replace("§", gemma.QUOTE), form, tags=CHANNEL, **options)


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('call:typed{code:§a "b" \\n,\n}§,n:-1.5e3}', {"code": 'a "b" \\n,\n}', "n": -1500.0}),
        ("call:typed{xs:[1,[],{a:null}],deep:{§a:b§:true}}", {"xs": [1, [], {"a": None}], "deep": {"a:b": True}}),
        (":typed{n:1}", {"n": 1}),
        ("typed{n:1}", {"n": 1}),
        ("call:default_api:typed{n:1}", {"n": 1}),
        ("call: typed { n : 1 , flag : True , note : None , }", {"n": 1, "flag": True, "note": None}),
        ("call:typed(code=§a§, n=1)", {"code": "a", "n": 1}),
        ('call:typed{code=\'it\\\'s, "so"\',body="a\\n\\u00e9"}', {"code": 'it\'s, "so"', "body": "a\né"}),
        ('call:typed{deep:{"id": "a\nb"},xs:[\'a\']}', {"deep": {"id": "a\nb"}, "xs": ["a"]}),
        ("call:typed{code:'a'§,body:\"b§}", {"code": "a", "body": "b"}),
        ("call:typed{code:Lyon, in France§,n:5}", {"code": "Lyon, in France", "n": 5}),
        ("call:typed{code:2031§}", {"code": "2031"}),
        ("call:typed{level:high,code:§}§}", {"level": "high", "code": "}"}),
        ("call:typed{level:high,code:a b§}", {"level": "high", "code": "a b"}),
        ("call:typed{code:007}", {"code": "007"}),
        ("call:typed{xs:[{a:1}]", {"xs": [{"a": 1}]}),
        (
            "call:typed{code:1.50,body:true,level:2,note:None}",
            {"code": "1.50", "body": "true", "level": "2", "note": None},
        ),
        ("call:typed{n:§5§,flag:§true§,xs:§[1, 2]§}", {"n": 5, "flag": True, "xs": [1, 2]}),
        ("call:typed{deep:{id:7,xs:[§1§,2]},n:§many§}", {"deep": {"id": "7", "xs": [1, 2]}, "n": "many"}),
        ("call:typed{other:7,another:§7§}", {"other": 7, "another": "7"}),
    ],
)
def test_the_ways_in_which_gemma_bends_calls_are_read(body, arguments):
    assert parse_gemma(f"<|tool_call>{body}<tool_call|>") == [("typed", arguments)]


@pytest.mark.parametrize(
    "arguments", ["{code:§open,n:1}", "{xs:[1,2}", "{code:a, b}", "{n:}", "{n:1e999}", "{xs:[1", "{xs:" + "[" * 70]
)
def test_a_gemma_call_that_could_be_read_in_two_ways_is_text_and_spares_the_next(arguments):
    bad = f"<|tool_call>call:typed{arguments}<tool_call|>"
    found = parse_gemma(f"{bad}<|tool_call>call:f{{}}<tool_call|>", unparsed=1)
    assert [found[0][0], *found[1:]] == ["malformed", ("text", bad.replace("§", gemma.QUOTE)), ("f", {})]


@pytest.mark.parametrize("head", [":exact{", "call:exact(", "call:api:exact{"])
def test_a_strict_gemma_call_that_went_round_its_grammar_is_text(head):
    assert parse_gemma(f"<|tool_call>{head}}}", unparsed=1) == [("text", f"<|tool_call>{head}}}")]


def test_a_gemma_call_needs_no_marker_at_the_start_of_the_answer():
    assert parse_gemma("<|channel>thought\nhm\n<channel|>call:f{n:1}") == [("thought", "hm"), ("f", {"n": 1})]
    for text in ("call: me later", "I would call:f{n:1}", "Like\ncall:f{n:1}\nthis."):
        assert parse_gemma(text) == [("text", text)]


@pytest.mark.parametrize("text", ["call: f(n=1)", "call:f(n)", "To try it, you would\ncall: f(n=1)", "call: f {n: 1}"])
def test_prose_about_a_call_is_not_one_of_gemmas(text):
    assert parse_gemma(text) == [("text", text)]


def test_a_gemma_thought_with_no_marker_ends_at_a_call_or_a_cut():
    assert parse_gemma("thought\nGo.<|tool_call>call:f{}<tool_call|>") == [("thought", "Go."), ("f", {})]
    assert parse_gemma("thought\nLet me", cut=True) == [("thought", "Let me")]


def test_a_gemma_call_may_end_a_thought_that_was_never_closed():
    assert parse_gemma("Go.<|tool_call>call:f{}<tool_call|>", opened=True) == [("thought", "Go."), ("f", {})]


def test_a_key_that_gemmas_template_lists_bare_is_read_bare():
    tools = read_tool_use([function("f", **{"filter[a]": INTEGERS, "x:y": INTEGERS})], None).allowed
    events = ReplyParser(ReplyShape(format=formats.GEMMA4, tools=tools)).feed("<|tool_call>call:f{filter[a]:[],x:y:[]}")
    assert json.loads("".join(text for _, text in events[1:])) == {"filter[a]": [], "x:y": []}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel>thought\na\n\nb\n<channel|>4\n", [("thought", "a\n\nb"), ("text", "4\n")]),
        ("<|channel>thought<channel|>4", [("text", "4")]),
        ("<|channel><|channel>thought\na<channel|>4", [("thought", "a"), ("text", "4")]),
        ("thought\na < b\n<channel|>4", [("thought", "a < b"), ("text", "4")]),
        ("thought<channel|>4", [("text", "4")]),
        ("thought\nbought\n<b>", [("text", "thought\nbought\n<b>")]),
        ("4<channel|>", [("text", "4")]),
        ("4<|channel>thought\n<channel|><channel|>", [("text", "4")]),
        ("So <|channel>thought\na<channel|>4", [("text", "So "), ("thought", "a"), ("text", "4")]),
        ("Write `<channel|>`.", [("text", "Write `<channel|>`.")]),
    ],
)
@pytest.mark.parametrize("form", [None, formats.GEMMA4], ids=["plain", "tools"])
def test_gemmas_thoughts_and_stray_tags_stay_out_of_the_answer(form, text, expected):
    assert parse_gemma(text, form) == expected


@settings(max_examples=400)
@given(data=st.data())
def test_any_of_gemmas_markup_is_the_same_whole_and_by_character(data):
    words = [*gemma.MARKERS, *CHANNEL, "<|tool_call>call:typed{", "call:f{", "code:", "n:1", *"{}[](),:='\"\\`a \n<"]
    words += ["thought\n", f"n:{gemma.QUOTE}", "1"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=14)))
    options = {name: data.draw(st.booleans()) for name in ("opened", "cut", "constrained")}
    assert read(text, formats.GEMMA4, tags=CHANNEL, **options) == read([text], formats.GEMMA4, tags=CHANNEL, **options)


@pytest.mark.parametrize("body", ["[typed(code='a\\'\\n', flag=True)]", 'typed(code="a\'\\n",flag=true)'])
def test_lfm2s_calls_are_python_or_json(body):
    found = parse(f"<|tool_call_start|>{body}<|tool_call_end|>", formats.LFM2)
    assert found == [("typed", {"code": "a'\n", "flag": True})]
