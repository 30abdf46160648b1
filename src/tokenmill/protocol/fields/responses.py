"""The fields of OpenAI's Responses API."""

from tokenmill.protocol.fields.common import (
    ALWAYS_CACHED,
    EFFORT,
    FORMAT,
    ONE_PLAIN_CHOICE,
    PROVIDER_ONLY,
    REASONING,
    SAMPLING,
    context_elsewhere,
)
from tokenmill.protocol.fields.rules import Shape, each, honoured, left_out, met, refused, spelling_of

# Calls of OpenAI's built-in tools, which a history may have from another provider. Each has its output as an item.
PAIRED_CALLS = {
    "apply_patch_call": "apply_patch_call_output",
    "clock_call": "clock_call_output",
    "computer_call": "computer_call_output",
    "local_shell_call": "local_shell_call_output",
    "program": "program_output",
    "shell_call": "shell_call_output",
    "video_metadata_call": "video_metadata_call_output",
    "video_read_call": "video_read_call_output",
}
# Each of these holds its own output, if it has any, in the field that is named.
HOSTED_CALLS = {
    "code_interpreter_call": "outputs",
    "file_search_call": "results",
    "mcp_call": "output",
    "web_search_call": "results",
}
LOGPROBS = "message.output_text.logprobs"

_NOT_RUN = "the server runs no built-in tool"
_BUILT_IN_TOOLS = """apply_patch clock code_interpreter computer computer_use computer_use_preview file_search
    image_generation local_shell mcp programmatic_tool_calling shell video_read web_search web_search_2025_08_26
    web_search_preview web_search_preview_2025_03_11"""

_TOOL_FORMAT = Shape(
    "A custom tool's `format`",
    {
        "type": honoured(
            "a grammar is shown to the model but not enforced, and is reported", values=("text", "grammar")
        ),
        "syntax": honoured(is_whole=True),
        "definition": honoured(),
    },
)
_TOOL: Shape = Shape(
    "A Responses tool",
    {
        "type": honoured(
            values={
                **each("function custom namespace", honoured()),
                "tool_search": honoured("only with `execution: client`"),
                **each(_BUILT_IN_TOOLS, left_out(_NOT_RUN)),
            },
            otherwise=left_out(_NOT_RUN),
        ),
        **each("name description strict", honoured()),
        **each("parameters execution", honoured(is_whole=True)),
        "allowed_callers": honoured("it must include `direct`", is_whole=True),
        "format": honoured(inner=_TOOL_FORMAT),
        "tools": honoured(inner=lambda: _TOOL),
        # A configuration_update's `tools` is one object, with these.
        **each("add replace definition", honoured("in a `configuration_update`", inner=lambda: _TOOL)),
        **each("remove reference", honoured("in a `configuration_update`", is_whole=True)),
        "defer_loading": left_out("the tool is listed from the start", neutral=(False,)),
        "output_schema": left_out("the model is shown only a tool's input"),
        "async": left_out("the model waits for each result", neutral=(False,)),
    },
)
_PART = Shape(
    "A part of a Responses item",
    {
        "type": honoured(
            values={
                **each("input_text output_text text reasoning_text summary_text refusal", honoured()),
                "input_image": honoured("for a vision model"),
                **each(
                    "input_file input_audio input_video input_video_reference",
                    honoured("only in a tool's result, where a note takes its place", is_whole=True),
                ),
            }
        ),
        **each("text refusal image_url", honoured()),
        "detail": honoured(values=("auto", "low", "high", "original")),
        "file_id": honoured("only in a tool's result, where a note takes the image's place"),
        "prompt_cache_breakpoint": ALWAYS_CACHED,
        **each("annotations logprobs parsed", met("the text is enough")),
    },
)
_REASONING = Shape(
    "`reasoning`, in Responses",
    {
        "effort": EFFORT,
        "summary": honoured(
            values={
                **each("auto concise detailed", honoured("the whole thought is its own summary")),
                "none": honoured("there is no summary"),
            }
        ),
        "generate_summary": spelling_of("summary"),
        "max_tokens": honoured("read as `thinking_token_budget`"),
        **each("enabled exclude", honoured()),
        "context": left_out("the chat template decides which past thoughts are shown", neutral=("auto",)),
        "mode": left_out("a model has one way to think", neutral=("standard",)),
        "experimental": left_out("a thought ends with its reply"),
    },
)
_TEXT = Shape(
    "`text`",
    {
        "format": honoured(inner=FORMAT),
        "verbosity": left_out("the model chooses its reply's length", neutral=("medium",)),
    },
)
_LOST = refused("the server cannot read or write a summary of a conversation. Send the conversation itself")
_ITEM = Shape(
    "A Responses input item",
    {
        "type": honoured(
            values={
                **each("message reasoning function_call function_call_output item_reference", honoured()),
                **each("custom_tool_call custom_tool_call_output additional_tools tool_search_output", honoured()),
                **each("configuration_update current_time_reminder", honoured()),
                "tool_search_call": honoured("left out if it has no `call_id`"),
                "agent_message": honoured("read as a user's message", is_whole=True),
                **dict.fromkeys(PAIRED_CALLS, honoured("read as a call", is_whole=True)),
                **dict.fromkeys(PAIRED_CALLS.values(), honoured("read as a call's result", is_whole=True)),
                **dict.fromkeys(
                    HOSTED_CALLS, honoured("read as a call and its result, or left out if it has none", is_whole=True)
                ),
                **each(
                    """image_generation_call mcp_approval_request mcp_approval_response mcp_list_tools
                    reasoning_deadline""",
                    left_out("it has nothing that the model could use"),
                ),
                **each("compaction compaction_trigger context_compaction", _LOST),
            }
        ),
        "role": honoured(values=("user", "assistant", "system", "developer")),
        **each("content summary output", honoured(inner=_PART)),
        **each("id call_id name namespace input current_time", honoured()),
        "arguments": honoured(is_whole=True),
        "encrypted_content": honoured("left out if the item has no text of its thought"),
        "tools": honoured(inner=_TOOL),
        "reasoning": honoured(inner=_REASONING),
        "text": honoured(inner=_TEXT),
        **each(
            "status phase execution caller created_by async parsed_arguments",
            met("it says how the item came about, which the model does not need"),
        ),
    },
)
_TOOL_CHOICE = Shape(
    "A Responses `tool_choice`",
    {
        "type": honoured(
            values={
                **each("function custom namespace allowed_tools", honoured()),
                **each(_BUILT_IN_TOOLS, refused(_NOT_RUN)),
            }
        ),
        **each("name namespace", honoured()),
        "mode": honoured(values=("auto", "required", "none")),
        "tools": honoured(is_whole=True),
    },
)
_CACHE_OPTIONS = Shape(
    "`prompt_cache_options`",
    {
        "prewarm": refused("send the prompt with max_output_tokens: 1", neutral=(False,)),
        **each("mode ttl comparison_response_id", left_out("the prefix cache goes by content")),
    },
)

RESPONSES = Shape(
    "Responses",
    {
        **SAMPLING,
        **REASONING,
        **ONE_PLAIN_CHOICE,
        **context_elsewhere("input", "instructions"),
        "input": honoured(inner=_ITEM),
        **each("instructions parallel_tool_calls top_logprobs", honoured()),
        "max_output_tokens": honoured("read as `max_tokens`, over which it takes precedence"),
        **each("store previous_response_id", honoured("with stored responses")),
        "tools": honoured(inner=_TOOL),
        "tool_choice": honoured(values=("auto", "none", "required"), inner=_TOOL_CHOICE),
        "max_tool_calls": honoured("it limits only built-in tools, of which none is run"),
        "reasoning": honoured(inner=_REASONING),
        "text": honoured(inner=_TEXT),
        "metadata": honoured("it is repeated in the response", is_whole=True),
        "include": honoured(
            values={
                LOGPROBS: honoured(),
                "reasoning.encrypted_content": met("a thought is returned as text, which can be replayed"),
                **each(
                    """code_interpreter_call.outputs computer_call_output.output.image_url file_search_call.results
                    message.input_image.image_url web_search_call.action.sources web_search_call.results""",
                    met("a response has no such item"),
                ),
            },
            otherwise=left_out("a response has no such part"),
        ),
        "truncation": left_out("a prompt that does not fit is refused", neutral=("disabled",)),
        "context_management": left_out("a prompt that does not fit is refused, and never compacted", neutral=([],)),
        "stream_options": left_out("events are not padded", neutral=({}, {"include_obfuscation": False})),
        "image": left_out("the server's own settings decide how images are read"),
        "prompt_cache_options": honoured(inner=_CACHE_OPTIONS),
        **each("access_programs background_options client_metadata storage_routing", PROVIDER_ONLY),
        "background": refused("stream the response instead", neutral=(False,)),
        "generate": refused("every request is answered", neutral=(True,)),
        "conversation": refused("use previous_response_id, or send the whole conversation"),
        "prompt": refused("no prompt templates are stored. Put its text in instructions"),
        "response_format": refused("give it as text.format"),
    },
)
