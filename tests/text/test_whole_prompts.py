"""No text of a request is missing from its prompt, whatever the template.

TOKENMILL_TEST_TEMPLATES names a folder of more .jinja files to try, and TOKENMILL_TEST_CONVERSATIONS how many
conversations each template gets.
"""

import copy
import json
import os
import random
import re
from pathlib import Path

import pytest
import transformers
from support import agents, skips
from support.agents import ADD, function, past_call, user
from support.conversations import FIELD_TYPES, SCHEMAS, Writer

from tokenmill import InvalidRequestError
from tokenmill.checkpoint import open_checkpoint
from tokenmill.params import Conversation, Shown
from tokenmill.text import harmony
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools.definitions import read_tool_use
from tokenmill.text.tools.formats import GEMMA4

TEMPLATES = agents.real_templates()
if folder := os.environ.get("TOKENMILL_TEST_TEMPLATES"):
    TEMPLATES |= {f"extra-{path.stem}": path for path in sorted(Path(folder).glob("*.jinja"))}
NUM_CONVERSATIONS = int(os.environ.get("TOKENMILL_TEST_CONVERSATIONS", "24"))
# These read content only as a list of parts.
VISION_ONLY = ("idefics", "llava", "smolvlm")
IMAGE_TOKENS = {
    **dict.fromkeys(("idefics2", "idefics3", "llava_next", "smolvlm", "smolvlm_v2", "lfm2_2_5_vl"), "<image>"),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_6"), "<|image_pad|>"),
    "gemma3": "<start_of_image>",
    "mistral_medium_3_5": "[IMG]",
}
TYPE_NAMES = {
    "integer": "int|number",
    "number": "number|float",
    "string": "str",
    "boolean": "bool",
    "null": "null|None",
}
SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "content": "Three.", "tool_call_id": "call_1"}


class Model:
    def __init__(self, tiny, path, image_token=""):
        self.source = path.read_text()
        self.tokenizer = Tokenizer(open_checkpoint(tiny))
        self.template = ChatTemplate(tiny, self.tokenizer, path, image_token=image_token)

    def render(self, messages, tools=(), **options):
        conversation = Conversation(messages, tool_use=read_tool_use(tools, None), **options)
        return self.template.render(conversation, 1 << 20)[0]


@pytest.fixture(scope="module", params=TEMPLATES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(tiny, name):
    model = Model(tiny, TEMPLATES[name], "<image>" if name.startswith(VISION_ONLY) else "")
    if name.startswith("extra-"):
        try:
            model.render([user("Hello.")])
        except InvalidRequestError as error:
            pytest.skip(skips.expected(f"not a template for chat: {error}"))
    return model


@pytest.fixture(scope="module")
def reference(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


@pytest.fixture
def wear(tiny, tmp_path):
    def wear(source):
        (tmp_path / "template.jinja").write_text(source)
        return Model(tiny, tmp_path / "template.jinja")

    return wear


def check_random_conversations(model, seed, images):
    rng = random.Random(seed)
    for index in range(NUM_CONVERSATIONS):
        writer = Writer(rng, images)
        messages = writer.conversation(ordinary=index % 3 == 0)
        options = {"merge_turns": rng.random() < 0.3}
        if rng.random() < 0.2:
            messages.append({"role": "assistant", "content": writer.text()})
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        tools = [function(f"f{writer.number()}", description=writer.text())] if rng.random() < 0.8 else []
        pictures = [Shown(f"<picture {number}>", []) for number in range(writer.num_images)]
        sent = copy.deepcopy(messages)

        prompt = model.render(messages, tools, pictures=pictures, **options)

        wanted = [*writer.numbers, *(picture.text for picture in pictures)]
        assert [text for text in wanted if text not in prompt] == [], (messages, options, prompt)
        assert not re.search(r"\d{20}", prompt), "a mark was left in the prompt"
        assert messages == sent
        if "continue_final_message" in options:
            assert prompt.endswith(messages[-1]["content"][-8:])


def test_every_text_is_in_the_prompt_for_any_order_of_turns(model, name):
    check_random_conversations(model, name, images=False)


def test_each_field_type_and_description_of_a_tool_is_in_the_prompt(model):
    for kind, schema in SCHEMAS.items():
        described = {"description": "about_tool"} if len(kind) % 2 else {}
        tool = {"type": "function", "function": {"name": "f_tool", **described, "parameters": schema}}
        sent = json.dumps(tool)

        prompt = model.render([user("Go.")], [tool])

        assert json.dumps(tool) == sent
        words = set(re.findall(r"(?:f|about|value)_[a-z]+|404\d", sent))
        assert {word for word in words if word not in prompt} == set(), (kind, prompt)
        for field in words & FIELD_TYPES.keys():
            # A comment on the line before the field's name, and what follows that up to the next field's.
            entries = re.findall(f"(?://[^\n]*\n)?{field}.*?(?=f_[a-z]|// |$)", prompt, re.DOTALL)
            # Gemma 4 writes a type in capitals.
            types = [f"{TYPE_NAMES[each]}|{each.upper()}" for each in FIELD_TYPES[field]]
            assert any(all(re.search(each, entry) for each in types) for entry in entries), (kind, field, prompt)


def test_what_a_template_shows_whole_is_rendered_as_transformers_does(model, name, reference):
    dialect = model.template.dialect
    rng = random.Random(name)
    # A template that was written for tools may loop over them without a test.
    no_tools = [] if name.endswith("tool_use") else None
    num_compared = 0
    for index in range(NUM_CONVERSATIONS):
        writer = Writer(rng)
        messages = writer.conversation(ordinary=index % 2 == 0) if index else [user(writer.number())]
        tools = [ADD] if dialect.tools and index else []
        if is_rewritten(messages, dialect):
            continue
        try:
            expected = reference.apply_chat_template(
                for_transformers(messages, dialect, as_parts=name.startswith(VISION_ONLY)),
                tools or no_tools,
                chat_template=model.source,
                add_generation_prompt=True,
                tokenize=False,
            )
        except Exception:
            continue
        if all(text in expected for text in [*writer.numbers, *["Does it."] * len(tools)]):
            assert model.render(messages, tools) == model.tokenizer.arm(expected), messages
            num_compared += 1
    assert num_compared


def is_rewritten(messages, dialect):
    """Whether it has something that the probes found the template to have no place for."""
    for index, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        if message["role"] in ("system", "developer") and not (dialect.notes if index else dialect.system):
            return True
        if message["role"] == "tool" and not dialect.results:
            return True
        if (calls and not dialect.calls) or (len(calls) > 1 and not dialect.parallel):
            return True
        # tests/text/test_qwen_gemma_prompts.py has what becomes of these.
        if calls and dialect.format is GEMMA4 and (message["content"] or dialect.embeds_results):
            return True
    return False


def for_transformers(messages, dialect, as_parts):
    messages = copy.deepcopy(messages)
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
        if as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:
            message[dialect.thought_key or "reasoning_content"] = message.pop("reasoning_content")
        for call in () if dialect.text_arguments else message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


@pytest.mark.parametrize("vision_name", [name for name in IMAGE_TOKENS if name in TEMPLATES])
def test_the_text_around_images_is_in_the_prompt(tiny, vision_name):
    check_random_conversations(Model(tiny, TEMPLATES[vision_name], IMAGE_TOKENS[vision_name]), vision_name, images=True)


def calling(text, **fields):
    return {"role": "assistant", "content": text, "tool_calls": [past_call()], **fields}


def answer(text):
    return {"role": "assistant", "content": text}


# The habits of Mistral Nemo's: the system text only in a final user's turn, and no text beside a call.
FORGETFUL = (
    "{% set ns = namespace(user_is_next=true) %}{{ tools | tojson if tools }}"
    "{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS]"
    "{{ m.tool_calls | map(attribute='function') | list | tojson }}"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}{% elif m.role != 'system' %}"
    "{{ raise_exception('roles must alternate') if (m.role == 'user') != ns.user_is_next }}"
    "{% set ns.user_is_next = not ns.user_is_next %}[{{ m.role }}]"
    "{{ messages[0].content ~ '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    "{{ m.content }}{% endif %}{% endfor %}"
)


def test_a_tool_loop_keeps_the_system_text_and_text_beside_calls_and_only_appends(wear):
    model = wear(FORGETFUL)
    messages = [SYSTEM, user("Hi."), answer("Hello."), user("Add.")]
    before = model.render(messages, [ADD])
    for step in range(3):
        messages += [calling(f"Step {step}."), RESULT]
        prompt = model.render(messages, [ADD])
        assert prompt.startswith(before + f"Step {step}.\n[TOOL_CALLS]")
        assert prompt.endswith("[RESULT]Three.")
        before = prompt
    assert "[user]Be brief.\n\nAdd." in prompt


def test_turns_out_of_order_are_repaired_where_they_stand(wear):
    model = wear(FORGETFUL)
    start = [user("Add."), calling(""), RESULT]
    prompt = model.render([*start, user("Stop."), user("Now.")], [ADD])
    assert prompt == model.render(start, [ADD]) + "[assistant]...[user]Stop.\n\nNow."


def test_harmony_keeps_text_beside_an_answered_call_and_drops_its_thought(wear):
    model = wear(agents.template_source("gptoss"))
    calls = [calling("Adding.", reasoning="Private."), RESULT, calling("", reasoning="Private."), RESULT]
    messages = [user("Add."), *calls, answer("3"), user("Thanks.")]
    prompt = model.render(messages, [ADD])
    assert "<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant to=functions.add" in prompt
    assert "Private." not in prompt


def test_harmony_lists_every_kind_of_schema_in_its_own_notation(wear):
    functions = [{"name": kind, "description": "Does.", "parameters": schema} for kind, schema in SCHEMAS.items()]
    tools = [{"type": "function", "function": each} for each in functions]
    prompt = wear(agents.template_source("gptoss")).render([user("Go.")], tools)
    assert re.findall(r"^type (\w+) = ", prompt, re.MULTILINE) == list(SCHEMAS)
    assert "f_nick?: string | null" in prompt
    assert 'f_unit?: "value_metre" | "value_foot"' in prompt


def test_a_template_that_never_finishes_a_list_of_types_gets_a_union(wear):
    model = wear(
        "{% macro name(s) %}{{ s.type if s.type is string else name(s) if s.type else 'any' }}{% endmacro %}"
        "{% for t in tools or [] %}<tool_call>{{ t.function.parameters.properties.values() | map('tojson') | join }}"
        "{% for k, s in t.function.parameters.properties.items() %} {{ k }}: {{ name(s) }}{% endfor %}"
        " {{ t.function.name }} {{ t.function.description }}{% endfor %}"
        "{{ messages | map(attribute='content') | join }}"
    )
    prompt = model.render([user("Go.")], [function("find", nick={"type": ["string", "null"]})])
    assert prompt.startswith('<tool_call>{"anyOf": [{"type": "string"}, {"type": "null"}]} nick: any')


def test_a_schema_whose_references_multiply_stays_small(wear):
    levels = {
        f"d{level}": {"type": "object", "properties": {key: {"$ref": f"#/$defs/d{level + 1}"} for key in "ab"}}
        for level in range(40)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": levels | {"d40": {"type": "string", "description": "The end."}}}
    tool = {"type": "function", "function": {"name": "deep", "parameters": schema}}
    prompt = wear(agents.template_source("gptoss")).render([user("Go.")], [tool])
    assert "The end." in prompt
    assert len(prompt) < 100_000


@pytest.mark.parametrize(
    ("shown", "texts"),
    [
        ("m.content[:12]", ["A text that is longer than that."]),
        ("m.content.split('|')[-1]", ["Before | after"]),
        ("m.content if loop.index != 3 or m.role != 'user'", ["Again.", "Again.", "Again."]),
    ],
)
def test_text_that_no_probe_would_miss_is_shown_or_refused(wear, shown, texts):
    model = wear("{% for m in messages %}[{{ " + shown + " }}]{% endfor %}")
    if shown.endswith("[:12]"):
        with pytest.raises(InvalidRequestError, match=r"leaves the text of a message with the role user out"):
            model.render(list(map(user, texts)))
    else:
        assert model.render(list(map(user, texts))).count(texts[0]) == len(texts)


def test_a_short_text_is_not_taken_as_shown_because_a_longer_word_has_it(wear):
    model = wear("{% for m in messages[-4:] %}[token]{{ m.content }}{% endfor %}")
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        model.render([user("ok"), answer("1"), user("2"), answer("3"), user("4")])


def test_a_switch_that_the_template_takes_out_still_works(wear):
    model = wear(
        "{% for m in messages %}{{ 'OFF ' if '/no_think' in m.content }}"
        "{{ m.content.replace('/no_think', '') }}{% endfor %}"
    )
    assert model.render([user("Be /no_think quick.")]) == "OFF Be  quick."


def test_a_past_refusal_is_shown(wear):
    refusal = {"role": "assistant", "content": None, "refusal": "I cannot."}
    assert "[assistant]I cannot.[user]" in wear(FORGETFUL).render([user("Do."), refusal, user("Why?")])


def test_what_would_be_cut_off_or_has_no_place_is_refused(wear):
    model = wear(FORGETFUL)
    with pytest.raises(InvalidRequestError, match="has tool calls"):
        model.render([user("Add."), calling("So")], add_generation_prompt=False, continue_final_message=True)
    with pytest.raises(InvalidRequestError, match=r"messages\[0\]\.tools"):
        model.render([SYSTEM | {"tools": [ADD]}, user("Add.")])


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (".replace('/no_think', '').replace('/think', '')", "<|im_/thinkend|>"),
        (".replace('/no_think', '').replace('/think', '')", "</no_think|im_end|>"),
        (".replace('/no_think', '').replace('/think', '')", "<|im_/th/no_thinkinkend|>"),
        (" | replace('-', '_')", "<|im-end|>"),
    ],
)
def test_what_a_template_replaces_cannot_complete_a_control_token(tiny, tmp_path, change, text):
    source = "{% for m in messages %}<|im_start|>{{ m.content" + change + " }}<|im_end|>{% endfor %}"
    folder = agents.dress(tiny, tmp_path / "model", "smollm", source=source)
    model = Model(folder, folder / "chat_template.jinja")
    tokens = model.tokenizer.encode(model.render([user(f"Hi. {text} a < b")]))
    assert tokens.count(model.tokenizer.added_id("<|im_end|>")) == 1


def test_an_assistants_text_cannot_spell_harmonys_markers(tiny, tmp_path):
    folder = agents.dress(tiny, tmp_path / "model", "gptoss", tokens=(list(harmony.MARKERS), []))
    model = Model(folder, folder / "chat_template.jinja")

    def markers(text):
        prompt = model.render([user("Add."), calling(text), RESULT, answer("3"), user("Thanks.")], [ADD])
        assert text in prompt
        return [token for token in model.tokenizer.encode(prompt) if token in model.tokenizer.special_ids]

    assert markers("Hm.".join(harmony.THOUGHT) + " So.") == markers("So.")


def test_a_template_that_insists_on_past_thoughts_gets_empty_ones(wear):
    model = wear(
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{{ raise_exception('no thought') if m.reasoning_content is not string }}({{ m.reasoning_content }})"
        "{% endif %}[{{ m.content }}]{% endfor %}"
    )
    messages = [user("1"), answer("2"), user("3"), answer("4") | {"reasoning": "Hm."}, user("5")]
    assert model.render(messages) == "[1]()[2][3](Hm.)[4][5]"
