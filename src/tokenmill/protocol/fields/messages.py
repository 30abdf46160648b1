"""The fields of Anthropic's Messages API."""

from tokenmill.protocol.anthropic_built_in_tools import CLIENT_TOOLS, TOOL_SEARCHES
from tokenmill.protocol.fields.common import (
    ALWAYS_CACHED,
    EFFORT,
    FORMAT,
    ONE_PLAIN_CHOICE,
    PROVIDER_ONLY,
    REASONING,
    SAMPLING,
    STATELESS,
    context_elsewhere,
)
from tokenmill.protocol.fields.rules import Rule, Shape, each, honoured, left_out, met, refused, spelling_of

_NO_SANDBOX = refused("the server runs no code and keeps no files")
_NO_MCP = "the server calls no MCP servers, so let the client call them"
_NO_BUILT_IN = refused("describe it as a tool of your own, with an input_schema")
_REPLAYED = left_out("it is the replayed work of a provider's own tool")

_TOOL = Shape(
    "A Messages tool",
    {
        "type": honoured(
            values={
                "custom": honoured(),
                **dict.fromkeys(CLIENT_TOOLS, honoured("the server supplies its schema", is_whole=True)),
                **dict.fromkeys(
                    TOOL_SEARCHES, honoured("it is left out, and all deferred tools are listed instead", is_whole=True)
                ),
                **each(
                    """advisor_20260301 code_execution_20250522 code_execution_20250825 code_execution_20260120
                    code_execution_20260521 web_fetch_20250910 web_fetch_20260209 web_fetch_20260309
                    web_fetch_20260318 web_search_20250305 web_search_20260209 web_search_20260318""",
                    left_out("the server runs no tools. A request with no other tool is refused"),
                ),
                "mcp_toolset": refused(_NO_MCP),
                **each(
                    """browser_toolset_20260801 computer_20241022 computer_20250124 computer_20251124
                    computer_toolset_20260801 wait_20261101""",
                    _NO_BUILT_IN,
                ),
            },
            otherwise=_NO_BUILT_IN,
        ),
        **each("name description strict defer_loading", honoured()),
        **each("input_schema input_examples", honoured(is_whole=True)),
        "allowed_callers": honoured("refused unless it has `direct`", is_whole=True),
        "eager_input_streaming": met("arguments are streamed as they come"),
        "cache_control": ALWAYS_CACHED,
    },
)
_CHANGED_TOOL = Shape(
    "A tool that is added or removed",
    {
        "type": honoured(
            values={
                **each("tool_reference tool_definition", honoured()),
                **each("mcp_tool_reference mcp_toolset_reference", refused(_NO_MCP)),
            }
        ),
        "name": honoured(),
        "definition": honoured(inner=_TOOL),
    },
)
_BLOCKS: Rule = honoured(inner=lambda: _BLOCK)
_SOURCE = Shape(
    "An image's or a document's `source`",
    {
        "type": honoured(
            values={
                **each("base64 url", honoured("for an image")),
                **each("text content", honoured("for a document")),
                "file": honoured("refused, except in a tool's result, where it is left out", is_whole=True),
            }
        ),
        **each("data url", honoured()),
        "media_type": honoured("a PDF is refused, except in a tool's result, where it is left out", is_whole=True),
        "content": _BLOCKS,
    },
)
_BLOCK: Shape = Shape(
    "A content block",
    {
        "type": honoured(
            values={
                **each("text image document search_result thinking tool_use tool_result", honoured()),
                **each("tool_reference tool_addition tool_removal", honoured()),
                "compaction": honoured("its summary stands for all the turns before it"),
                "redacted_thinking": left_out("only its provider can read it"),
                **each(
                    """server_tool_use web_search_tool_result web_fetch_tool_result code_execution_tool_result
                    bash_code_execution_tool_result text_editor_code_execution_tool_result tool_search_tool_result
                    advisor_tool_result mcp_tool_use mcp_tool_result mcp_tool_listing browser_state""",
                    _REPLAYED,
                ),
                "fallback": met("it is no part of the prompt"),
                "container_upload": _NO_SANDBOX,
            }
        ),
        **each("text title context thinking signature id name tool_use_id is_error tool_name", honoured()),
        "input": honoured(is_whole=True),
        **each("content tool_changes", _BLOCKS),
        "source": honoured(inner=_SOURCE),
        "tool": honoured(inner=_CHANGED_TOOL),
        "status": honoured(
            values={
                "completed": honoured(),
                "failed": honoured("read as `is_error`"),
                "running": refused("the model cannot wait for a tool"),
            }
        ),
        "cache_control": ALWAYS_CACHED,
        "parsed_output": met("it repeats `text`"),
        "citations": left_out("replies cite nothing", neutral=([], {"enabled": False})),
        "caller": left_out("every call is shown as the model's own", neutral=({"type": "direct"},)),
        "toolset_name": left_out("a tool is known by its name"),
        "transformations": left_out("the server's own settings decide how images are scaled"),
        "encrypted_content": left_out("only its provider can read it"),
    },
)
_OUTPUT_CONFIG = Shape(
    "`output_config`",
    {
        "effort": EFFORT,
        "format": honoured(inner=FORMAT),
        "task_budget": left_out("it is advice to a model that was trained to read it"),
    },
)
_MESSAGE = Shape(
    "A Messages turn",
    {
        "role": honoured(values=("user", "assistant", "system")),
        "content": honoured("a system message may lack it", inner=_BLOCK),
        "clear_at": honoured(values=("never", "next_user_message")),
        "output_config": honoured(
            "the last one's effort holds", inner=Shape("A turn's `output_config`", {"effort": EFFORT})
        ),
    },
)
_TOOL_CHOICE = Shape(
    "A Messages `tool_choice`",
    {
        "type": honoured(values={**each("auto any tool none", honoured()), "required": spelling_of("any")}),
        **each("name disable_parallel_tool_use", honoured()),
    },
)
_RESUMPTION = Shape("`resumption`", {"type": left_out("no token is given out"), "token": refused(STATELESS)})

MESSAGES = Shape(
    "Messages",
    {
        **SAMPLING,
        **REASONING,
        "messages": honoured(inner=_MESSAGE),
        "system": _BLOCKS,
        "max_tokens": honoured("a required ceiling; 0 only fills the prefix cache"),
        **each("max_completion_tokens max_output_tokens", spelling_of("max_tokens")),
        "tools": honoured(inner=_TOOL),
        "tool_choice": honoured(inner=_TOOL_CHOICE),
        "parallel_tool_calls": honoured(),
        "output_config": honoured(inner=_OUTPUT_CONFIG),
        **each("output_format response_format", honoured("read as `output_config.format`", inner=FORMAT)),
        "metadata": honoured(inner=Shape("`metadata`, in Messages", {"user_id": honoured("read as `user`")})),
        "resumption": honoured(inner=_RESUMPTION),
        "context_management": left_out("a prompt that does not fit is refused, so that the client can compact it"),
        "betas": left_out("no feature needs one"),
        **each(
            """billing_policy diagnostics fallback_credit_token fallbacks inference_geo server_timeout_minutes speed
            user_profile_id workspace_id""",
            PROVIDER_ONLY,
        ),
        "container": _NO_SANDBOX,
        "mcp_servers": refused(_NO_MCP, neutral=([],)),
        "compaction": refused("the server summarises no conversation"),
        **ONE_PLAIN_CHOICE,
        **context_elsewhere("messages", "system"),
    },
)
