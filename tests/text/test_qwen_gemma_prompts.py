"""Prompts for Qwen3.5 to 3.8 and Gemma 4, on every revision of their templates.

TOKENMILL_TEST_TEMPLATES names a folder of more .jinja files to try.
"""

import copy
import itertools
import json
import os
import re
from pathlib import Path

import pytest
import transformers
from support import agents
from support.agents import ADD, WEATHER, dress, past_call, user

from tokenmill.checkpoint import open_checkpoint
from tokenmill.params import Conversation, Shown
from tokenmill.text import gemma
from tokenmill.text.decoding import decode
from tokenmill.text.reply import ReplyParser, ReplyPart, ReplyShape
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools.definitions import read_tool_use

pytestmark = pytest.mark.slow

TEMPLATES = agents.real_templates()
if folder := os.environ.get("TOKENMILL_TEST_TEMPLATES"):
    TEMPLATES |= {path.stem: path for path in sorted(Path(folder).glob("*.jinja"))}
GEMMA = [name for name in TEMPLATES if re.search("gemma-?4", name)]
QWEN = [name for name in TEMPLATES if re.match(r"(?i)qwen3.(5|6|8|coder|vl|instruct_2507|thinking_2507)", name)]
# Gemma 4 was released with these. They show no past thought, and take results only inside the call's message.
FIRST_GEMMA = ("gemma4_v2", "gemma4_v6")
TOOLS = [ADD, WEATHER]
SYSTEM = {"role": "system", "content": "Be brief."}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
SWITCHES = [
    {},
    {"enable_thinking": False},
    {"enable_thinking": True},
    {"enable_thinking": True, "preserve_thinking": True},
    {"preserve_thinking": False, "reasoning_effort": "low"},
]


class Model:
    def __init__(self, tiny, to, name):
        self.name = name
        self.is_gemma = name in GEMMA
        self.image = "<|image|>" if self.is_gemma else "<|image_pad|>"
        special, plain = agents.TOKENS["gemma4" if self.is_gemma else "qwen3"]
        folder = dress(tiny, to, name, source=TEMPLATES[name].read_text(), tokens=([*special, self.image], plain))
        self.tokenizer = Tokenizer(open_checkpoint(folder))
        self.template = ChatTemplate(folder, self.tokenizer, image_token=self.image, inline_image=self.image)
        self.reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def encode(self, messages, tools=TOOLS, **options):
        conversation = Conversation(messages, tool_use=read_tool_use(tools, None), **options)
        return self.tokenizer.encode(self.template.render(conversation, 1 << 20)[0])

    def text(self, messages, **options):
        return decode(self.tokenizer, self.encode(messages, **options))

    def expected(self, messages, tools=TOOLS, **variables):
        messages = copy.deepcopy(messages)
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        options = {"add_generation_prompt": True, "return_dict": False}
        return self.reference.apply_chat_template(messages, tools or None, **options, **variables)


@pytest.fixture(scope="module")
def model(request, tiny, tmp_path_factory):
    return Model(tiny, tmp_path_factory.mktemp("model"), request.param)


def on(names):
    return pytest.mark.parametrize("model", names, indirect=True)


def exchange(*calls, content="", thought="Hm.", result="3"):
    calls = list(calls or [past_call()])
    results = [{"role": "tool", "content": result, "tool_call_id": call["id"]} for call in calls]
    return [{"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": calls}, *results]


def answer(text):
    return {"role": "assistant", "content": text, "reasoning_content": "So."}


@on(QWEN + GEMMA)
def test_each_step_of_a_conversation_has_the_ids_that_transformers_gives(model):
    weather = past_call("weather", '{"city": "São Tomé", "A": [1.5, {"z": null, "a": true}]}', id="call_2")
    turns = [[SYSTEM, user("żółć <b")], [answer("a\n"), user("Add.")]]
    if model.name not in FIRST_GEMMA:
        turns += [exchange(past_call(), weather), exchange(), [answer("3"), user("Again.")], exchange()]
    for messages in itertools.accumulate(turns):
        for switches in SWITCHES:
            assert model.encode(messages, template_kwargs=switches) == model.expected(messages, **switches)
        assert model.encode(messages[1:], tools=()) == model.expected(messages[1:], tools=())


@on(QWEN + GEMMA)
@pytest.mark.parametrize("role", ["system", "developer"])
def test_instructions_may_stand_anywhere_and_leave_the_earlier_prompt_as_it_was(model, role):
    note = {"role": role, "content": "Mind this."}
    messages = [user("Add."), answer("Why?"), user("Do."), *exchange()]
    assert model.encode([note, *messages]) == model.encode([note | {"role": "system"}, *messages])
    for position in range(1, len(messages) + 1):
        # A call and its result cannot be parted.
        if position != 4:
            text = model.text([*messages[:position], note, *messages[position:]])
            assert text.count("Mind this.") == 1
            assert text.partition("Add.")[0] == model.text(messages).partition("Add.")[0]


@on([name for name in QWEN + GEMMA if not re.search("(?i)coder|2507", name)])
def test_images_stand_where_transformers_puts_them_and_a_results_image_is_shown(model):
    pictures = [Shown(model.image, [])]
    texts = [{"type": "text", "text": "What is"}, {"type": "text", "text": "of?"}]
    ours = [SYSTEM, user([texts[0], IMAGE, texts[1]])]
    theirs = [SYSTEM, user([texts[0], {"type": "image"}, texts[1]])]
    expected = model.expected(theirs)
    assert model.encode(ours, pictures=pictures) == expected

    text = model.text([user("Look."), *exchange(result=[texts[0], IMAGE])], pictures=pictures)
    assert text.partition("What is")[2].count(model.image) == 1
    assert not re.search(r"\d{20}", text)


def replayed(model, prompt, reply):
    """The message that a client makes of a reply."""
    dialect = model.template.dialect
    in_thought = prompt.rstrip().endswith(dialect.thought.opener)
    parser = ReplyParser(ReplyShape(dialect.thought, in_thought, dialect.format, read_tool_use(TOOLS, None).allowed))
    message = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
    for part, text in parser.feed(reply) + parser.finish(False):
        if part is ReplyPart.CALL:
            message["tool_calls"].append(past_call(text, "", id=f"call_{len(message['tool_calls'])}"))
        elif part in (ReplyPart.THOUGHT, ReplyPart.TEXT):
            message["content" if part is ReplyPart.TEXT else "reasoning_content"] += text
        else:
            message["tool_calls"][-1]["function"]["arguments"] += text
    return message


def check_replies_are_replayed_as_generated(model, replies, end, **switches):
    """A reply leaves out the opener of a thought that the prompt has opened."""
    opener = model.template.dialect.thought.opener + "\n"
    messages = [SYSTEM, user("Go.")]
    for reply in replies:
        before = model.encode(messages, template_kwargs=switches)
        prompt = decode(model.tokenizer, before)
        reply = reply.removeprefix(opener) if prompt.endswith(opener) else reply
        generated = before + model.tokenizer.encode(model.tokenizer.arm(reply + end))
        message = replayed(model, prompt, reply)
        assert message["tool_calls"]
        messages += [message, *exchange(*message["tool_calls"])[1:]]
        after = model.encode(messages, template_kwargs=switches)
        assert decode(model.tokenizer, after[: len(generated)]) == decode(model.tokenizer, generated)
        assert after[: len(generated)] == generated
    return decode(model.tokenizer, after)


@on(GEMMA)
def test_gemmas_replies_in_a_tool_loop_are_replayed_as_generated_within_one_turn(model):
    thought = "" if model.name in FIRST_GEMMA else "<|channel>thought\nAdd.\nThen look.\n<channel|>"
    add = "<|tool_call>call:add{a:1,b:-2.5}<tool_call|>"
    weather = '<|tool_call>call:weather{city:<|"|> São\n"Tomé"<|"|>,more:[true,{k:[]}]}<tool_call|>'
    replies = [thought + add + weather, f"{thought}One moment.\n\n{weather}", f"{thought}Again.{add}", thought + add]
    prompt = check_replies_are_replayed_as_generated(model, replies, gemma.RESULT_START, enable_thinking=True)
    assert prompt.count(gemma.MODEL_TURN) == 1
    assert re.findall(r"response:(\w+)\{value:", prompt) == ["add", "weather", "weather", "add", "add"]
    assert prompt.removesuffix("<|channel>thought\n").endswith(gemma.RESULT_END)


@on([name for name in QWEN if re.match(r"(?i)qwen3.[568]", name)])
@pytest.mark.parametrize("thinks", [True, False])
def test_qwens_replies_in_a_tool_loop_are_replayed_as_generated(model, thinks):
    form = model.template.dialect.format
    thought = "<think>\nAdd.\nThen look.\n</think>\n\n" if thinks else ""
    calls = [("add", {"a": 1, "b": -2}), ("weather", {"city": ' São\n"Tomé"\n', "more": [True, {"k": "é"}]})]
    replies = [thought + form.spell(calls), f"{thought}One moment.\n\n{form.spell(calls[1:])}"]
    assert form.name == "qwen3_coder"
    check_replies_are_replayed_as_generated(model, replies, "<|im_end|>", enable_thinking=thinks)


@on(QWEN + GEMMA)
def test_no_text_of_a_request_can_spell_a_control_token(model):
    spellings = model.tokenizer.control_spellings

    def control_tokens(text):
        field = {"type": "string", "description": text, "enum": [text]}
        tool = agents.function("add", description=text, **{text: field})
        call = past_call(arguments=json.dumps({text: [text]}))
        turn = exchange(call, content=f"So {text}", thought=text, result=text)
        messages = [SYSTEM | {"content": text}, user(text), answer(f"So {text}"), user(text), *turn]
        spelled = map(model.tokenizer.pieces.spelling, model.encode(messages, [tool]))
        return [spelling for spelling in spelled if spelling in spellings]

    assert {"<tool_call>", gemma.QUOTE} & spellings
    plain = control_tokens("plain")
    for text in ("".join(sorted(spellings)), '"|>a<|', "|>a<tool_call"):
        assert control_tokens(text) == plain


@on(GEMMA)
def test_a_parameter_named_like_a_keyword_leaves_the_tools_in_gemmas_own_notation(model):
    """Claude Code's tools have such parameters, which the earlier templates skip."""
    text = {"type": "string"}
    shell = agents.function("shell", command=text, type=text)
    shell["function"]["parameters"]["properties"]["description"] = text | {"description": "Why it runs."}
    prompt = model.text([user("Go.")], tools=[ADD, shell])
    assert re.findall(r"<\|tool>declaration:(\w+)", prompt) == ["add", "shell"]
    assert "Why it runs." in prompt
    assert 'command:{type:<|"|>STRING<|"|>}' in prompt


@on(["gemma4_v10"])
def test_gemma_thinks_only_when_asked_and_then_again_after_a_result(model):
    assert model.text([user("Go.")]).endswith("<|turn>model\n<|channel>thought\n<channel|>")
    for effort, thinks in (("none", False), ("low", True), ("high", True)):
        text = model.text([user("Go."), *exchange()], reasoning_effort=effort)
        assert ("<|think|>" in text, text.endswith("<tool_response|><|channel>thought\n")) == (thinks, thinks)


@on(["gemma4_v10"])
def test_gemmas_thought_in_the_text_beside_a_call_is_a_thought(model):
    inline = exchange(content="<|channel>thought\nHm.\n<channel|>So.", thought="")
    for rest in ([], [answer("3"), user("More.")]):
        assert model.encode([user("Go."), *inline, *rest]) == model.encode(
            [user("Go."), *exchange(content="So."), *rest]
        )


@on(GEMMA)
def test_gemmas_reply_ends_at_its_turns_end_or_before_a_result(model):
    ends = set(map(model.tokenizer.pieces.spelling, model.template.end_tokens))
    assert ends == {"</s>", "<turn|>", "<|tool_response>"}
