"""No field that changes what a request means is ignored."""

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from support.servers import HELLO

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.anthropic_requests import read_message
from tokenmill.protocol.body import Body
from tokenmill.protocol.openai_requests import read_chat, read_completion
from tokenmill.protocol.responses_requests import read_response

SMALLEST = {
    read_chat: {"messages": HELLO},
    read_completion: {"prompt": "hello"},
    read_message: {"messages": HELLO, "max_tokens": 9},
    read_response: {"input": "hello"},
}
SDK_FIELDS = {
    read_chat: ChatParams,
    read_completion: CompletionParams,
    read_message: MessageCreateParamsBase,
    read_response: ResponseCreateParamsBase,
}
# These only steer a provider's caching, billing, placement or storage, or save context that we refuse to overflow.
HARMLESS = {
    read_chat: """metadata prediction prompt_cache_key prompt_cache_options prompt_cache_retention store
        stream_options verbosity""",
    read_completion: "stream_options",
    read_message: """betas billing_policy context_management diagnostics fallback_credit_token fallbacks
        inference_geo server_timeout_minutes speed user_profile_id workspace_id""",
    read_response: """access_programs background_options context_management image prompt_cache_key
        prompt_cache_retention storage_routing stream_options truncation""",
}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "add", "input": {}}]}


def read(reader, **fields):
    return reader(Body(SMALLEST[reader] | fields))


def is_ignored(reader, name):
    try:
        return name in read(reader, **{name: {"type": "something"}}).ignored
    except InvalidRequestError:
        return False


@pytest.mark.parametrize("reader", SDK_FIELDS)
def test_of_the_sdks_fields_only_the_harmless_are_ignored(reader):
    ignored = {name for name in SDK_FIELDS[reader].__annotations__ if is_ignored(reader, name)}
    assert ignored == set(HARMLESS[reader].split())


def result(**fields):
    return [*HELLO, CALL, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", **fields}]}]


@pytest.mark.parametrize(
    ("reader", "fields", "param"),
    [
        (read_message, {"thread": {"type": "continue", "previous_message_id": "m"}}, "thread"),
        (read_message, {"resumption": {"type": "enabled", "token": "t"}}, "resumption.token"),
        (read_message, {"compaction": {"type": "summarize"}}, "compaction"),
        (read_message, {"instructions": "Be brief."}, "instructions"),
        (read_message, {"messages": result(status="running")}, "messages[2].content[0].status"),
        (
            read_message,
            {"tools": [{"name": "a", "input_schema": {}, "allowed_callers": ["code_execution_20260120"]}]},
            "tools[0].allowed_callers",
        ),
        (
            read_response,
            {"tools": [{"type": "function", "name": "a", "allowed_callers": ["programmatic"]}]},
            "tools[0].allowed_callers",
        ),
        (read_response, {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        (read_response, {"system": "Be brief."}, "system"),
        (read_chat, {"system": "Be brief."}, "system"),
        (read_chat, {"previous_response_id": "r"}, "previous_response_id"),
        (read_completion, {"messages": HELLO}, "messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(reader, fields, param):
    with pytest.raises(InvalidRequestError) as caught:
        read(reader, **fields)
    assert caught.value.param == param


def contents(messages):
    return [message["content"] for message in read(read_message, messages=messages).prompts[0].messages]


def test_a_failed_result_is_shown_as_an_error():
    assert contents(result(content="no", status="failed"))[-1] == "Error: no"
    assert contents(result(content="no", status="completed"))[-1] == "no"


def test_a_system_message_for_one_turn_leaves_the_prompt_after_it():
    turn = [*HELLO, {"role": "system", "content": "Shout.", "clear_at": "next_user_message"}]
    assert contents(turn) == ["hello", "Shout."]
    assert contents([*turn, {"role": "assistant", "content": "HI"}, *HELLO]) == ["hello", "HI", "hello"]
