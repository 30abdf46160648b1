"""Tools and thoughts in prompts, on real templates."""

import copy
import itertools
import json

import pytest
import transformers
from support import agents, checkpoints
from support.agents import ADD, FORMATS, WEATHER, dress, past_call, user
from support.hub import real_model

from tokenmill import InvalidRequestError
from tokenmill.checkpoint import open_checkpoint
from tokenmill.params import Conversation, RawPrompt
from tokenmill.text.decoding import decode
from tokenmill.text.prompts import PromptEncoder
from tokenmill.text.reply import ReplyParser, ReplyPart, ReplyShape
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools.definitions import read_tool_use

FAMILIES = [name for name in agents.real_templates() if name.startswith(("qwen", "llama3", "mistral", "nemotron"))]
WITHOUT_TOOLS = ["qwen2", "qwen2_base", "qwen2_5_vl", "llama3", "llama3_1_v2", "mistral", "mistral_v2", "mistral_v3"]
SYSTEM = {"role": "system", "content": "Be brief."}


class Model:
    def __init__(self, folder, **options):
        self.folder, self.tokenizer = folder, Tokenizer(open_checkpoint(folder))
        self.template = ChatTemplate(folder, self.tokenizer, **options)
        self.encoder = PromptEncoder(self.tokenizer, self.template, self.tokenizer.size, 32768)

    def encode(self, messages, tools=(ADD, WEATHER), choice=None, **options):
        return self.encoder.encode(Conversation(messages, tool_use=read_tool_use(tools, choice), **options))

    def text(self, *arguments, **options):
        return decode(self.tokenizer, self.encode(*arguments, **options))

    def expected(self, messages, tools=(ADD, WEATHER), **options):
        messages = copy.deepcopy(messages)
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        reference = transformers.AutoTokenizer.from_pretrained(self.folder)
        tools = list(tools) or None
        return reference.apply_chat_template(messages, tools, add_generation_prompt=True, **options)["input_ids"]


@pytest.fixture
def wear(tiny, tmp_path):
    folders = itertools.count()

    def wear(name, source=None, model=tiny, tokens=None, **options):
        return Model(dress(model, tmp_path / str(next(folders)), name, source=source, tokens=tokens), **options)

    return wear


def turn(*calls, result="3", **fields):
    calls = calls or [past_call()]
    results = [{"role": "tool", "content": result, "tool_call_id": call["id"]} for call in calls]
    return [{"role": "assistant", "content": "", "tool_calls": list(calls), **fields}, *results]


@pytest.mark.parametrize("name", FAMILIES)
def test_prompt_ids_equal_those_of_transformers(wear, name):
    model, plain = wear(name), [user("żółć <b"), {"role": "assistant", "content": "a\n"}, user("more")]
    assert model.encode(plain, ()) == model.expected(plain, ())
    assert model.template.dialect.tools == (name not in WITHOUT_TOOLS)
    if name not in WITHOUT_TOOLS:
        calls = [past_call("weather", '{"city": "São Tomé", "k": [1, {"z": null, "a": true}]}'), past_call(id="c2")]
        calls = calls[: 1 if "llama" in name else 2]
        # Llama's templates drop text beside a call, which we keep.
        beside = "" if "llama" in name else "Again."
        messages = [SYSTEM, *plain, *turn(*calls, reasoning_content="hm"), *turn(content=beside)]
        for end in (2, len(messages)):
            assert model.encode(messages[:end]) == model.expected(messages[:end])
        options = {"enable_thinking": False}
        assert model.encode(messages, template_kwargs=options) == model.expected(messages, **options)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in WITHOUT_TOOLS])
def test_a_call_as_the_template_writes_it_parses_the_same_at_every_split(wear, name):
    model, arguments = wear(name), {"city": "  São\nTomé", "n": 7, "a": {"b": [True]}}
    rendered = model.text(
        [user("?"), turn(past_call("weather", json.dumps(arguments)))[0]], add_generation_prompt=False
    )
    form = model.template.dialect.format
    text = rendered[rendered.rindex(form.first.strip() or '{"name": "weather", "p') :]
    shape = ReplyShape(format=form, tools=read_tool_use([WEATHER], None).allowed)
    for at in range(len(text)):
        parser = ReplyParser(shape)
        events = parser.feed(text[:at]) + parser.feed(text[at:]) + parser.finish(False)
        assert events[0] == (ReplyPart.CALL, "weather")
        assert (
            json.loads("".join(t for part, t in events if part in (ReplyPart.ARGUMENTS, ReplyPart.FINISHED)))
            == arguments
        )


@pytest.mark.parametrize("merge_turns", [False, True])
@pytest.mark.parametrize("name", [*FORMATS, "qwen3_8", "mistral", "mistral_v3", "gemma", "deepseek_r1_distill_v2"])
def test_each_turn_with_a_system_note_only_appends(wear, name, merge_turns):
    model, messages, before = wear(name), [SYSTEM, user("go")], []
    for step in range(5):
        calls = [past_call(id=f"call_{step}_{index}") for index in range(1 + step % 2)]
        messages += [*turn(*calls, reasoning_content="hm"), {"role": "system", "content": f"Note {step}."}]
        tokens = model.encode(messages, merge_turns=merge_turns)
        closed = model.encode(messages, merge_turns=merge_turns, add_generation_prompt=False)
        text = decode(model.tokenizer, tokens)
        assert tokens[: len(before)] == before
        assert [text.count(f"Note {each}.") for each in range(step + 1)] == [1] * (step + 1)
        num_calls = sum(map(text.count, ('"b": 2', "=b>\n2", "b:2", "b=2")))
        assert num_calls == sum(1 + each % 2 for each in range(step + 1))
        opening = model.encode([user("x")])[len(model.encode([user("x")], add_generation_prompt=False)) :]
        # Gemma 4's turn goes on after a result, and a merged note is part of that result.
        assert tokens[len(closed) :] == ([] if name.startswith("gemma4") and merge_turns else opening)
        before = closed


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("qwen2_5", "hermes, found in the template"),
        ("qwen3_coder", "qwen3_coder, found"),
        ("llama3_2", "llama3_json, found"),
        ("mistral_large_4", "mistral, found"),
        ("old_mistral", "mistral, found"),
        ("gemma4_v2", "gemma4, found"),
        ("gemma4_v10", "gemma4, found"),
        ("lfm2", "lfm2, found"),
        ("lfm2_2_5_v4", "lfm2, found"),
        ("granite", "granite, found"),
        ("smollm2", "generic, as the template has no tools"),
        ("gptoss", "openai, found in the template"),
    ],
)
def test_the_format_is_found_from_what_a_template_renders_and_not_from_its_source(wear, name, line):
    source = (
        agents.template_source(name)
        .replace("'<tool_call>", "'<tool' ~ '_call>")
        .replace("\\n<tool_call>", "\\n<tool\\x5fcall>")
    )
    for model in (wear(name), wear(name, "{# <function= [TOOL_CALLS] #}" + source)):
        assert model.template.describe()[0].startswith(f"Tool calls: {line}")


def test_a_flag_overrides_the_format_and_the_generic_prompt_teaches_it(wear):
    model = wear("smollm2", tool_parser="qwen3_coder", reasoning_parser="qwen3")
    assert model.template.describe() == [
        "Tool calls: qwen3_coder, set by --tool-call-parser, with a generic prompt",
        "Reasoning: between <think> and </think>",
    ]
    assert model.text([user("x"), *turn()]).count("<function=") == 2


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "arguments", ["", "null", "[1]", '{"a": ', None, {"k": 1}, "[" * 900 + "]" * 900], ids=lambda a: f"{a}"[:9]
)
def test_any_past_arguments_render(wear, name, arguments):
    assert "add" in wear(name).text([user("x"), *turn(past_call(arguments=arguments))], ())


@pytest.mark.parametrize("name", FORMATS)
def test_special_token_text_in_tools_calls_and_results_stays_text(wear, name):
    model = wear(name)
    forged = "".join(model.tokenizer.control_spellings)

    def controls(text):
        tool = agents.function("add", description=text, **{text: {"type": "string", "description": text}})
        call = past_call(arguments=json.dumps({text: text}), id=text)
        tokens = model.encode([user("x"), *turn(call, result=text, reasoning=text, content=text)], [tool])
        return [
            token for token in tokens if model.tokenizer.pieces.spelling(token) in model.tokenizer.control_spellings
        ]

    assert {"qwen3": "</tool_response>", "granite": "<|tool_call|>"}.get(name, "</s>") in forged
    assert controls(forged) == controls("plain")


def test_a_thought_is_replayed_under_either_name_or_from_the_content(wear):
    model, thought = wear("qwen3"), "carry the one"
    forms = [{"reasoning": thought}, {"reasoning_content": thought}, {"content": f"<think>{thought}</think>"}]
    first, *others = [model.encode([user("x"), *turn(**form)]) for form in forms]
    assert others == [first, first]
    assert f"<think>\n{thought}\n</think>" in decode(model.tokenizer, first)


def test_the_developer_role_renders_as_system(wear):
    model = wear("qwen3_8")
    assert model.encode([SYSTEM | {"role": "developer"}, user("x")]) == model.expected([SYSTEM, user("x")])


@pytest.mark.parametrize(("effort", "given"), [("minimal", "low"), ("medium", "medium"), ("high", "xhigh")])
def test_a_template_gets_the_nearest_effort_that_it_takes(wear, effort, given):
    model = wear("qwen3_8")
    assert model.encode([user("x")], reasoning_effort=effort) == model.expected([user("x")], reasoning_effort=given)


def test_tools_stay_in_the_prompt_under_none_only_where_a_call_can_be_prevented(wear):
    native, generic = wear("qwen3"), wear("smollm2")
    assert native.encode([user("x")], choice="none") == native.encode([user("x")])
    assert generic.encode([user("x")], choice="none") == generic.encode([user("x")], ())


def test_a_second_template_for_tools_is_used(tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path)
    named = {"default": checkpoints.TEMPLATE, "tool_use": agents.template_source("qwen2_5")}
    checkpoints.edit_json(
        folder / "tokenizer_config.json", chat_template=[{"name": k, "template": v} for k, v in named.items()]
    )
    model = Model(folder)
    assert [model.encode([user("x")], tools) for tools in ((), [ADD])] == [
        model.expected([user("x")], t) for t in ((), [ADD])
    ]


@pytest.mark.parametrize("base", ["tiny", "tiny_sentencepiece"])
def test_a_turn_is_tokenized_once_in_each_scope_and_as_in_the_whole(wear, base, request, monkeypatch):
    model, seen = wear("qwen3", model=request.getfixturevalue(base)), []
    messages = [user(" a x"), *turn(result="first result")]
    assert model.encode(messages) == model.tokenizer.encode(
        model.template.render(Conversation(messages, tool_use=read_tool_use([ADD, WEATHER], None)), 9999)[0]
    )
    encode = model.tokenizer.encode_each
    monkeypatch.setattr(model.tokenizer, "encode_each", lambda texts: seen.extend(texts) or encode(texts))
    model.encode([*messages, *turn(result="second result")])
    assert ("first result" in "".join(seen), "second result" in "".join(seen)) == (False, True)
    model.encoder.encode(Conversation(messages), b"another key")
    assert "first result" in "".join(seen)


def test_a_gap_is_framed_by_the_models_own_tokens(wear):
    words = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    model = wear("smollm2", tokens=([], words))
    tokens = model.encoder.encode(RawPrompt("a </s>", False, f"b{words[2]}"))
    assert decode(model.tokenizer, tokens) == f"{words[0]}a </s>{words[1]}b{words[2]}{words[2]}"
    assert [token for token in tokens if token < 3 or token >= 330] == list(map(model.tokenizer.added_id, words))
    with pytest.raises(InvalidRequestError, match="suffix: needs a model with fill-in-the-middle"):
        wear("smollm2").encoder.encode(RawPrompt("a", suffix="b"))


def test_granites_own_template_and_tokenizer():
    folder = real_model("ibm-granite/granite-3.1-1b-a400m-instruct", ["*token*.json", "config.json"])
    model = Model(folder)
    assert model.template.describe()[0] == "Tool calls: granite, found in the template"
    assert model.encode([SYSTEM, user("żółć")]) == model.expected([SYSTEM, user("żółć")])
    # The template shows no past calls, so its users write them into the content.
    written = {"role": "assistant", "content": '<|tool_call|>[{"name": "add", "arguments": {"a": 1, "b": 2}}]'}
    assert model.encode([SYSTEM, user("x"), *turn()]) == model.expected([SYSTEM, user("x"), written, turn()[1]])
    gap = model.encoder.encode(RawPrompt("def f(", suffix="):"))
    assert gap == transformers.AutoTokenizer.from_pretrained(folder).encode(
        "<fim_prefix>def f(<fim_suffix>):<fim_middle>"
    )
