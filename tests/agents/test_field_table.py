"""The table of request fields has all that the SDKs can send, and the parsers do what it says."""

import copy
from typing import Literal

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import EmbeddingCreateParams, VideoCreateParams, completion_create_params, image_generate_params
from openai.types.audio import SpeechCreateParams, transcription_create_params
from openai.types.chat import completion_create_params as chat_params
from support.agents import ADD, for_anthropic, user
from support.sdk_fields import missing
from support.servers import HELLO
from typing_extensions import TypedDict

from tokenmill import SamplingParams
from tokenmill.errors import InvalidRequestError, TokenmillError
from tokenmill.protocol.anthropic_requests import read_message
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields import media, pooling
from tokenmill.protocol.fields.chat import CHAT, COMPLETIONS
from tokenmill.protocol.fields.messages import MESSAGES
from tokenmill.protocol.fields.rules import Fate
from tokenmill.protocol.openai_requests import read_chat, read_completion
from tokenmill.text.messages import check_messages

SMALLEST = {
    read_chat: {"messages": HELLO},
    read_completion: {"prompt": "hello"},
    read_message: {"messages": HELLO, "max_tokens": 9},
}
SHAPES = {read_chat: CHAT, read_completion: COMPLETIONS, read_message: MESSAGES}
SCHEMA = {"type": "object"}


def read(reader, **fields):
    return reader(Body(SMALLEST[reader] | fields))


def meaning(request):
    return request.prompts, request.params, request.stream, request.writer.args


@pytest.mark.parametrize(
    ("sdk_type", "shape"),
    [
        (chat_params.CompletionCreateParamsStreaming, CHAT),
        (completion_create_params.CompletionCreateParamsStreaming, COMPLETIONS),
        (message_create_params.MessageCreateParamsStreaming, MESSAGES),
        (message_count_tokens_params.MessageCountTokensParams, MESSAGES),
        (beta_create_params.MessageCreateParamsStreaming, MESSAGES),
        (beta_count_params.MessageCountTokensParams, MESSAGES),
        (EmbeddingCreateParams, pooling.EMBEDDINGS),
        (SpeechCreateParams, media.SPEECH),
        (transcription_create_params.TranscriptionCreateParamsStreaming, media.TRANSCRIPTIONS),
        (image_generate_params.ImageGenerateParamsStreaming, media.IMAGES),
        (VideoCreateParams, media.VIDEOS),
    ],
    ids=lambda value: getattr(value, "title", ""),
)
def test_the_table_has_every_field_and_value_of_the_installed_sdks(sdk_type, shape):
    assert missing(sdk_type, shape) == set()


def test_a_newer_sdk_would_fail_that_test():
    class Message(TypedDict):
        role: Literal["user", "critic"]
        mood: str

    class Newer(TypedDict):
        messages: list[Message]
        service_tier: Literal["auto", "warp"] | None
        stop: Message
        colour: str

    lacking = {"messages.role=critic", "messages.mood", "service_tier=warp", "stop.role", "stop.mood", "colour"}
    assert missing(Newer, CHAT) == lacking


@pytest.mark.parametrize("shape", SHAPES.values(), ids=lambda shape: shape.title)
def test_every_sampling_parameter_has_a_row(shape):
    assert SamplingParams.model_fields.keys() <= shape.rows.keys()


@pytest.mark.parametrize("reader", SHAPES)
def test_each_row_is_true(reader):
    plain = meaning(read(reader))
    for name, rule in SHAPES[reader].rows.items():
        for neutral in rule.neutral:
            request = read(reader, **{name: neutral})
            assert (meaning(request), request.ignored) == (plain, []), name
        if rule.fate is Fate.REFUSED:
            with pytest.raises(InvalidRequestError) as caught:
                read(reader, **{name: 7})
            assert (caught.value.param, caught.value.code) == (name, "unsupported_parameter")
        elif rule.fate is not Fate.HONOURED:
            request = read(reader, **{name: 7})
            assert (meaning(request), request.ignored) == (plain, [name] * (rule.fate is Fate.LEFT_OUT))
        elif name not in ("stream_options", "messages", "prompt"):
            # No field takes such a list, so only a parser that never reads the field would let it pass.
            with pytest.raises(InvalidRequestError):
                read(reader, **{name: [[None]]})


@pytest.mark.parametrize("reader", SHAPES)
def test_no_value_in_any_field_is_worse_than_a_refusal_or_changes_the_callers_body(reader):
    values = [0, -1, 2.0, 1e300, True, "", "a", [], [1], ["a"], [{}], {}, {"type": []}, {"type": "text"}]

    def bodies(shape, depth):
        for name, rule in shape.rows.items():
            if rule.fate is Fate.HONOURED:
                yield from ({name: value} for value in [*values, *rule.values])
            if rule.shape and depth:
                for inner in bodies(rule.shape, depth - 1):
                    yield {name: [{"role": "user"} | inner] if name == "messages" else inner}
                    yield {name: [{"type": "text"} | inner]}

    outcomes = set()
    for fields in bodies(SHAPES[reader], depth=2):
        before = copy.deepcopy(fields)
        try:
            read(reader, **fields)
            outcomes.add("read")
        except TokenmillError:
            outcomes.add("refused")
        assert fields == before
    assert outcomes == {"read", "refused"}


OFF = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
ON = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.mark.parametrize("reader", [read_chat, read_message])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *(({name: 9}, {"max_tokens": 9}) for name in ("n_predict", "num_predict", "max_new_tokens")),
        ({"max_tokens": 2.0, "top_k": 3.0, "seed": 4.0}, {"max_tokens": 2, "top_k": 3, "seed": 4}),
        ({"repeat_penalty": 1.1, "random_seed": 3}, {"repetition_penalty": 1.1, "seed": 3}),
        ({"stop_sequences": ["a"]}, {"stop": ["a"]}),
        ({"service_tier": "fast"}, {"service_tier": "priority"}),
        ({"guided_json": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        ({"json_schema": SCHEMA}, {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        ({"regex": "a"}, {"structured_outputs": {"regex": "a"}}),
        ({"grammar": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"thinking": {"type": "between_tools"}}, OFF),
        ({"reasoning": {"enabled": False}}, OFF),
        ({"enable_thinking": False}, OFF),
        ({"think": False}, OFF),
        ({"think": True}, ON),
        ({"think": "low"}, {"reasoning_effort": "low"}),
        ({"reasoning": {"effort": "low", "exclude": True}}, {"reasoning_effort": "low", "include_reasoning": False}),
        ({"reasoning": {"max_tokens": 5}}, {"thinking_token_budget": 5}),
        ({"reasoning_budget_tokens": 5}, {"thinking_token_budget": 5}),
        ({"thinking": {"type": "enabled", "budget_tokens": 5}}, ON | {"thinking_token_budget": 5}),
    ],
    ids=lambda fields: "-".join(fields),
)
def test_another_dialects_spelling_is_read_as_our_control(reader, theirs, ours):
    request = read(reader, **theirs)
    assert (meaning(request), request.ignored) == (meaning(read(reader, **ours)), [])
    assert meaning(request) != meaning(read(reader, max_tokens=8))


def test_ollamas_options_are_read_and_the_requests_own_fields_win():
    options = {"num_predict": 5, "temperature": 0, "top_k": 1, "num_ctx": 99, "mirostat": 0}
    request = read(read_chat, options=options, format="json", top_k=2)
    assert request.params == SamplingParams(
        max_tokens=5, temperature=0, top_k=2, structured_outputs={"json_object": True}
    )
    assert request.ignored == ["options.num_ctx", "options.top_k"]


@pytest.mark.parametrize(
    ("reader", "fields", "message"),
    [
        (read_chat, {"max_tokens": 0}, "max_tokens: should be at least 1, not 0"),
        (read_chat, {"max_completion_tokens": -5}, "max_completion_tokens: should be at least 1, not -5"),
        (read_completion, {"max_tokens": -5}, "max_tokens: should be at least 0, not -5"),
        (read_chat, {"options": {"num_predict": 0}}, "options.num_predict: should be at least 1"),
        (read_chat, {"max_tokens": 2.5}, "max_tokens: input should be a valid integer"),
        (read_chat, {"repeat_penalty": "a"}, "repeat_penalty: input should be a valid number"),
        (read_chat, {"stop": ["a"], "stop_sequences": ["b"]}, "stop_sequences: means the same as stop"),
        (read_chat, {"guided_regex": "a", "format": "json"}, "format: cannot be combined"),
        (read_chat, {"think": True, "enable_thinking": False}, "enable_thinking and think disagree"),
        (read_chat, {"functions": [ADD["function"]], "tools": [ADD]}, "functions: cannot be combined with tools"),
        (read_chat, {"options": {"use_beam_search": True}}, "options.use_beam_search: is not supported"),
        (read_chat, {"messages": [user([{"type": "file"}])]}, "content[0].type: file is not supported"),
        (read_chat, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs: cannot be streamed"),
        (read_message, {"messages": [{"role": "system"}]}, "messages: should be a list of at least one message"),
        (read_message, {"messages": [user([{"type": "mcp_tool_use"}, {"type": "text"}])]}, "content[1].text: is req"),
    ],
    ids=lambda value: value.partition(":")[0] if isinstance(value, str) else "",
)
def test_an_error_uses_the_requests_own_names_and_the_right_number(reader, fields, message):
    with pytest.raises(InvalidRequestError) as caught:
        read(reader, **fields)
    assert message in str(caught.value)


def test_extras_at_any_depth_are_left_out_and_reported():
    text = {"type": "text", "text": "hello", "cache_control": {"type": "ephemeral"}}
    request = read(read_chat, messages=[user([{"type": "thinking"}, text]) | {"mood": 1}], service_tier="warp")
    assert check_messages(request.prompts[0].messages) == HELLO
    assert request.ignored == ["messages[0].content[0]", "messages[0].mood", "service_tier"]

    searched = [{"type": "server_tool_use", "id": "a"}, {"type": "web_search_tool_result"}, text | {"citations": [{}]}]
    turns = [*HELLO, {"role": "assistant", "content": searched}, *HELLO]
    request = read(read_message, messages=turns, thinking={"type": "adaptive", "display": "titles"})
    assert [message["content"] for message in request.prompts[0].messages] == ["hello"] * 3
    assert request.ignored == [
        *(f"messages[1].content{end}" for end in ("[0]", "[1]", "[2].citations")),
        "thinking.display",
    ]


def test_a_system_message_needs_no_content():
    turns = [*HELLO, {"role": "system", "output_config": {"effort": "low"}}]
    [conversation] = read(read_message, messages=turns, output_config={"effort": "high"}).prompts
    assert (conversation.messages, conversation.reasoning_effort) == (HELLO, "low")
    [conversation] = read(read_chat, messages=[{"role": "system", "content": None}, *HELLO]).prompts
    assert check_messages(conversation.messages) == [{"role": "system", "content": ""}, *HELLO]


def test_a_compaction_block_stands_for_the_turns_before_it():
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": for_anthropic(ADD)}}

    def conversation(**block):
        answer = {"role": "assistant", "content": [{"type": "compaction", **block}, {"type": "text", "text": "Yes."}]}
        return read(read_message, system="Be brief.", messages=[user("old"), answer, user("new")]).prompts[0]

    compacted = conversation(content="They said hello.", tool_changes=[added])
    system, summary, *rest = (message["content"] for message in compacted.messages)
    assert (system, "They said hello." in summary, rest) == ("Be brief.", True, ["Yes.", "new"])
    assert list(compacted.tool_use.allowed) == ["add"]
    assert [message["content"] for message in conversation(content=None).messages][1] == "old"
