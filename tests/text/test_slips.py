"""What models write in place of their template's call. Each case is also read at every split."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agents import function
from support.replies import parse_reply, read_reply

from tokenmill.text import harmony
from tokenmill.text.reply import ReplyParser, ReplyPart, ReplyShape, Tags
from tokenmill.text.tools import formats
from tokenmill.text.tools.definitions import read_tool_use
from tokenmill.text.tools.formats import GRANITE, HERMES, LFM2, LLAMA, MISTRAL, OLD_MISTRAL, QWEN3_CODER

TEXT = {"type": "string"}
INTEGER = {"type": "integer"}
EDIT = function("edit", path=TEXT, text=TEXT, line=INTEGER)
DEFINITIONS = [EDIT, function("web-search", query=TEXT), function("exact", strict=True, line=INTEGER)]
DEFINITIONS += [function("run", input={"type": "object"}), function("Twin"), function("twin"), function("get", id=TEXT)]
TOOLS = read_tool_use(DEFINITIONS, None).allowed
CALL = ("edit", {"path": "a", "line": 1})
ARGUMENTS = json.dumps(CALL[1])
OBJECT = f'{{"name": "edit", "arguments": {ARGUMENTS}}}'
ALL = [form for form in (*formats.FORMATS.values(), OLD_MISTRAL) if form is not formats.HARMONY]


def parse(text, form, **options):
    return parse_reply(text, form, TOOLS, **options)[0]


def assert_no_call(text, form, **options):
    """All that the model wrote comes back as text."""
    found = [each for each in parse(text, form, **options) if each[0] not in ("malformed", "cut")]
    assert found == [("text", text)]


def xml(body, head="<function=edit>"):
    """A | stands for a newline."""
    return f"<tool_call>|{head}|{body}".replace("|", "\n")


PATH = "<parameter=path>|a|</parameter>|"
LINE = "<parameter=line>|1|</parameter>|"
END = "</function>|</tool_call>"


@pytest.mark.parametrize(
    "text",
    [
        xml(f"<parameter=path>|a|{LINE}{END}"),
        xml(f"{PATH}<parameter=line>|1|{END}"),
        xml(f"{LINE}<parameter=path>a{END}"),
        xml(f"{LINE}<parameter=path>|a|</function>"),
        xml(f"{PATH}{LINE}</tool_call>"),
        xml("<parameter=line>|1|<parameter=path>|a|</tool_call>|"),
        xml(f"<parameter=path>a</path>|<parameter=line>1</parameter|{END}"),
        xml(f"{LINE}<parameter=path>|a|</param>|{END}"),
        xml(f"<parameter=path|a|</parameter>|{LINE}{END}"),
        xml(f'<parameter name="path">a</parameter>|<parameter name="line">1</parameter>|{END}'),
        xml(f'<parameter name="path">a|<parameter name="line">1</parameter>|{END}'),
        xml(f'{PATH}<parameter name="line">1</parameter>|{END}'),
        xml(f"{PATH}{LINE}</function>|{END}"),
        xml(f"{PATH}{LINE}{END}", head="<function=edit"),
        xml(f"{PATH}{LINE}{END}", head='<function name="edit">'),
        xml(f"{PATH}{LINE}{END}", head="<function=functions.Edit>"),
        xml(f"{ARGUMENTS}|{END}"),
        xml(f"{ARGUMENTS}|</tool_call>", head="<function>edit</function>"),
        f"<tool_call>\n{OBJECT}\n</tool_call>",
    ],
)
@pytest.mark.parametrize("form", [QWEN3_CODER, HERMES], ids=lambda form: form.name)
def test_a_slip_in_xml_is_read(form, text):
    assert parse(text, form) == [CALL]
    assert parse(f"{text}\n{form.spell([CALL])}", form) == [CALL, CALL]


@pytest.mark.parametrize(
    "body",
    [
        f"<parameter=text>|a|{END}|and more",
        f"<parameter=text>|Like this:|<function=edit>|{PATH}",
        "<parameter=text>|<function>x|</function>",
        f"<parameter=text>|<text>a</text>|{END}",
        f"{PATH}<parameter=text>|half a fi",
        PATH,
        "<function=edit>",
        f"<parameter=other|a|</parameter>|{END}",
        f"<parameter=path>a<parameter=line>1</parameter>{END}",
        f"<parameter=path>a</value>|{LINE}{END}",
        f"{LINE}<parameter=path>|a|</parameter1>|{END}",
        f'{{"path": "a"}}|{LINE}{END}',
    ],
)
def test_xml_that_leaves_doubt_is_text(body):
    assert_no_call(xml(body), QWEN3_CODER)


@pytest.mark.parametrize(
    "value",
    [
        "a\n</function>\nb",
        "a</text>",
        "a</param>",
        "use <parameter=path> here",
        "a\n</tool_call>\nb",
        "<p>\n</p>\n",
        "</p>",
        '1</parameter>\n<parameter name="size">2',
        'a\n<parameter name="path">b',
    ],
)
def test_a_whole_xml_call_keeps_a_value_that_looks_like_a_slip(value):
    assert parse(QWEN3_CODER.spell([("edit", {"text": value})]), QWEN3_CODER) == [("edit", {"text": value})]


def test_a_value_that_lacks_its_closing_tag_may_end_with_a_tag_of_its_own():
    assert parse(xml(f"<parameter=text>|<b>a</b>|{END}"), QWEN3_CODER) == [("edit", {"text": "<b>a</b>"})]


@pytest.mark.parametrize(
    "body",
    [
        OBJECT[:-1],
        OBJECT + "}",
        "{" + OBJECT + "}",
        '{{"name": "edit", "arguments": {{"path": "a", "line": 1}}}}',
        OBJECT.replace('"', "'"),
        '{name: "edit", arguments: {path: "a", line: 1,},}',
        OBJECT.replace("arguments", "args"),
        OBJECT.replace("name", "tool_name").replace("arguments", "input"),
        OBJECT.replace("name", "function"),
        OBJECT.replace("edit", "functions.edit"),
        f'{{"id": "1", "type": "function", "function": {OBJECT}}}',
        '{"name": "edit", "path": "a", "line": 1}',
        f"```json\n{OBJECT}\n```",
        f"[{OBJECT}",
        f"[{OBJECT[:-1]}]",
        f"[{OBJECT},]",
    ],
)
def test_a_slip_in_json_is_read(body):
    assert parse(f"<tool_call>\n{body}\n</tool_call>", HERMES) == [CALL]
    assert parse(f"<|tool_call|>{body}", GRANITE) == [CALL]


@pytest.mark.parametrize("gap", ["", "\n", ", ", ";\n"])
def test_several_calls_may_share_one_tag(gap):
    assert parse(f"<tool_call>{OBJECT}{gap}{OBJECT}</tool_call>", HERMES) == [CALL, CALL]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r'"it\'s"', "it's"),
        (r"""'say "a", it\'s'""", 'say "a", it\'s'),
        (r'"\"\d+\.\" C:\users"', r'"\d+\." C:\users'),
        (r'"\u00e9\n\/"', "é\n/"),
        ('"a\\\nb"', "a\\\nb"),
        ("[True, None, 'True', {a: -1.5e3},]", [True, None, "True", {"a": -1500.0}]),
    ],
)
@pytest.mark.parametrize(
    ("form", "frame"),
    [
        (HERMES, '<tool_call>{"name": "edit", "arguments": {"x": §}}'),
        (MISTRAL, '[TOOL_CALLS]edit[ARGS]{"x": §}'),
        (LFM2, "<|tool_call_start|>[edit(x=§)]"),
    ],
    ids=["hermes", "mistral", "lfm2"],
)
def test_a_value_in_pythons_spelling_is_read(form, frame, written, value):
    assert parse(frame.replace("§", written), form) == [("edit", {"x": value})]


@pytest.mark.parametrize(
    "body",
    [
        r'{"name": "edit", "arguments": {"path": "C:\dir\new"}}',
        r'{"name": "edit", "arguments": {"text": "\x1b"}}',
        '{"name": "edit", "arguments": {"text": "He said "no" twice"}}',
        r'{"name": "edit", "arguments": {"path": "\\host\dir"}}',
        r'{"name": "edit", "arguments": {"text": "s/\/usr\.d/x/"}}',
        r"""{"name": "edit", "arguments": {"text": "print('it\'s')"}}""",
        '{"name": "edit", "arguments": {"x": {"y": 1, "line": 1}}',
        '{"name": "edit", "arguments": {"path": "a"}},\n  "line": 1}}',
        '{"name": "edit", "arguments": {"path": "a"}}}, "line": 1}',
        "{'name': 'edit', 'arguments': {'path': 'a'}}, 'line': 1}}",
        '{name: "edit", arguments: {path: "a"}}, line: 1}}',
        '{"function": {"name": "edit", "arguments": {"path": "a"}}, "line": 1}}}',
        '{"name": "edit"}\n<parameter=path>a</parameter>',
        '{"id": "call_1", "name": "get"}',
        '{"name": "edit", "parameters": {"type": "object", "properties": {"line": {}}}}',
        '{"name": "edit", "arguments": {"path": a}}',
        '{"name": "edit", "arguments": {"path": "a"',
        '{"name": "edit", "arguments": {"x": {"y": 1}}}, "line": 1}}',
        '{"name": "edit", "path": "a", "arguments": {"line": 1}}',
        '{"name": "edit", "path": "a", "other": 1}',
        '{"input": {"a": 1}, "name": "run"}',
        '{"name": "TWIN", "arguments": {}}',
        '{"name": "files.edit", "arguments": {}}',
    ],
)
def test_json_that_leaves_doubt_is_text(body):
    assert_no_call(f"<tool_call>{body}</tool_call>", HERMES)


def test_a_last_brace_may_be_missing_after_an_inner_object():
    text = '<tool_call>{"name": "edit", "arguments": {"line": 1, "x": {"line": 2}}</tool_call>'
    assert parse(text, HERMES) == [("edit", {"line": 1, "x": {"line": 2}})]


@pytest.mark.parametrize("form", [HERMES, QWEN3_CODER], ids=lambda form: form.name)
def test_an_example_after_a_mention_of_the_marker_is_text(form):
    text = f"This goes after <tool_call>\n```json\n{OBJECT}\n```\nand then it runs."
    assert parse(text, form) == [("text", text)]


def test_a_parameter_with_an_envelopes_name_stays_a_parameter():
    assert parse('<tool_call>{"name": "run", "input": {"a": 1}}', HERMES) == [("run", {"input": {"a": 1}})]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (MISTRAL, f"[TOOL_CALLS]edit{ARGUMENTS}"),
        (MISTRAL, f"[TOOL_CALLS]edit[ARGS]{ARGUMENTS}}}"),
        (MISTRAL, f"edit[ARGS]{ARGUMENTS}"),
        (OLD_MISTRAL, f"[TOOL_CALLS] [{OBJECT}".replace('"', "'")),
        (LLAMA, f"<function=edit>{ARGUMENTS}</function>"),
        (LLAMA, f'{{"type": "function", "function": "edit", "parameters": {ARGUMENTS}}}'),
        (LLAMA, f'{{"type": "function", "function": {OBJECT}}}'),
        (LLAMA, OBJECT[:-1]),
        (LLAMA, "<|python_tag|>edit(path='a', line=1)"),
        (LLAMA, '<|python_tag|>edit.call(path="a", line=1)'),
        (LLAMA, "[edit(path='a', line=1)]"),
        (LFM2, "[edit(path='a', line=1)]<|tool_call_end|>"),
        (LFM2, f"<|tool_call_start|>[{OBJECT}]<|tool_call_end|>"),
        (LFM2, "<|tool_call_start|>[edit(path='''a''', line=01),]<|tool_call_end|>"),
    ],
)
def test_a_formats_own_slips_are_read(form, text):
    assert parse(text, form) == [CALL]


@pytest.mark.parametrize(
    ("body", "call"),
    [
        (r"edit(text=r'\d\n')", ("edit", {"text": r"\d\n"})),
        ('edit(text="""a "b"\nc""", path="")', ("edit", {"text": 'a "b"\nc', "path": ""})),
        ("edit(size=(8, 6), from=007)", ("edit", {"size": [8, 6], "from": "007"})),
        ("edit(size=(8,))", ("edit", {"size": [8]})),
        ("web_search('a, b')", ("web-search", {"query": "a, b"})),
    ],
)
def test_pythons_other_literals_are_read(body, call):
    assert parse(f"<|tool_call_start|>[{body}]<|tool_call_end|>", LFM2) == [call]


@pytest.mark.parametrize(
    "body", ["edit('a')", "edit(text=f'{x}')", "edit(text='sed '1,2p' f')", "web-search(query)", "edit(text=('a'))"]
)
def test_python_that_leaves_doubt_is_text(body):
    assert_no_call(f"<|tool_call_start|>[{body}]<|tool_call_end|>", LFM2)


@pytest.mark.parametrize("form", ALL, ids=lambda form: f"{form.name}-{form.body}")
class TestEveryFormat:
    @pytest.mark.parametrize("frame", ["{}", "\n[\n {}\n]\n", "<tools>\n{}\n</tools>", "<function-call> {}"])
    def test_an_answer_that_is_only_a_call_needs_no_marker(self, form, frame):
        assert parse(f"<think>hm</think>{frame.format(OBJECT)}", form) == [("thought", "hm"), CALL]

    @pytest.mark.parametrize(
        "text",
        [
            f"```json\n{OBJECT}\n```",
            f"`{OBJECT}`",
            f"[{OBJECT}]\nThat is what a call looks like.",
            f"You could send:\n[{OBJECT}]",
            f"You could send:\n<tools>{OBJECT}</tools>",
            "edit(path='a')",
            "Call it like this:\n[edit(path='a')]",
            "[edit](https://example.com)",
            '[{"name": "edit", "parameters": {"path": "string", "line": "integer"}}]',
            '<tools>{"name": "web-search", "parameters": {"query": {"type": "string"}}}</tools>',
            '{"name": "edit"}',
            '{"name": "edit", "path": "a"}',
            '{"tool": "edit", "args": {"path": "a"}}',
            json.dumps(
                {"type": "function", "function": {"name": "edit", "parameters": EDIT["function"]["parameters"]}}
            ),
        ],
    )
    def test_an_example_or_a_json_answer_is_text(self, form, text):
        assert_no_call(text, form)

    def test_an_unmarked_call_is_text_if_cut_or_under_a_constraint(self, form):
        assert_no_call(f"[{OBJECT}]", form, cut=True)
        assert_no_call(f"[{OBJECT}]", form, constrained=True)

    def test_an_unmarked_call_is_text_after_a_prefilled_answer(self, form):
        parser = ReplyParser(ReplyShape(format=form, tools=TOOLS, follows_text=True))
        events = parser.feed(f"[{OBJECT}]") + parser.finish(cut=False)
        assert {part for part, _ in events} == {ReplyPart.TEXT}

    def test_an_answer_in_json_is_not_held_back(self, form):
        for text in ('{"city": "Ly', "[1] So", '{"name": "Ada", "a'):
            assert ReplyParser(ReplyShape(format=form, tools=TOOLS)).feed(text) == [(ReplyPart.TEXT, text)]

    def test_a_misspelled_name_is_never_a_strict_tools(self, form):
        assert_no_call(form.spell([("Exact", {"line": "x"})]), form)

    @settings(max_examples=80)
    @given(data=st.data())
    def test_any_wreck_is_the_same_at_any_split_and_its_calls_are_json(self, form, data):
        spellings = [each.spell([CALL]) for each in (form, form, HERMES, QWEN3_CODER)] + ["[edit(path='a')]"]
        text = data.draw(st.sampled_from(spellings))
        words = [*"{}[](),'\"\\\n<", "", "", "</function>", "</tool_call>", "</path>", "True", "\\u00", OBJECT]
        for _ in range(data.draw(st.integers(1, 3))):
            start = data.draw(st.integers(0, len(text)))
            text = text[:start] + data.draw(st.sampled_from(words)) + text[start + data.draw(st.integers(0, 13)) :]
        cut = data.draw(st.booleans())
        assert read_reply(text, form, TOOLS, cut=cut) == read_reply([text], form, TOOLS, cut=cut)

    @settings(max_examples=40)
    @given(st.text("ab \n\\'\"{}[],:<>/`é", max_size=12), st.integers())
    def test_a_call_with_no_slip_is_never_mended(self, form, text, line):
        call = ("edit", {"line": line, "text": text})
        assert read_reply(form.spell([call]), form, TOOLS) == ([call], 0)


def test_a_closing_tag_shows_a_call_that_follows_text():
    assert parse(f"Editing.\n{OBJECT}\n</tool_call>", HERMES) == [("text", "Editing."), CALL]
    assert_no_call(f"It ends with\n{OBJECT}\n</tool_call>\nlike so.", HERMES)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, xml(f"{LINE}{END}", head="<function=exact>")),
        (HERMES, "<tool_call>{'name': 'exact', 'arguments': {}}"),
        (HERMES, '<tool_call>{"name": "exact", "args": {}}'),
        (HERMES, '<tool_call>{"name": "exact", "line": "x"}'),
        (QWEN3_CODER, '<tool_call>{"name": "exact", "arguments": {}}'),
        (QWEN3_CODER, xml(f"{LINE}{END}", head='<function="exact">')),
        (QWEN3_CODER, xml(f"{LINE}{END}", head="<function=exact")),
        (QWEN3_CODER, xml(f"{{}}{END}", head="<function=exact>")),
        (MISTRAL, "[TOOL_CALLS]exact{}"),
        (MISTRAL, "exact[ARGS]{}"),
        (LLAMA, "<|python_tag|>exact(line='x')"),
        (LLAMA, "<function=exact>{}</function>"),
        (LFM2, '<|tool_call_start|>{"name": "exact", "arguments": {}}'),
        (LFM2, "[exact(line='x')]"),
    ],
)
def test_no_slip_takes_a_strict_call_round_its_grammar(form, text):
    assert_no_call(text, form)


@pytest.mark.parametrize(
    ("header", "arguments"),
    [
        ("commentary to=functions.functions.edit", ARGUMENTS),
        ("commentary<|constrain|>functions.edit", ARGUMENTS),
        ("commentary to=edit", "{'path': 'a', 'line': 1,}"),
    ],
)
def test_harmonys_slips_are_read(header, arguments):
    text = f"<|channel|>{header}<|message|>{arguments}"
    assert parse(text, formats.HARMONY, tags=Tags(*harmony.THOUGHT)) == [CALL]


def test_harmony_runs_no_call_that_a_brace_ended_early():
    text = harmony.call_header("edit") + '{"path": "a"}, "line": 1}'
    assert [kind for kind, _ in parse(text, formats.HARMONY, tags=Tags(*harmony.THOUGHT))] == ["malformed", "text"]
