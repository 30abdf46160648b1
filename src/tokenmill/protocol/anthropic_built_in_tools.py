"""Anthropic's built-in tools come with no schema, since its own models were trained on them. Others must be told."""

from typing import Any

Json = dict[str, Any]

TOOL_SEARCHES = (
    "tool_search_tool_bm25",
    "tool_search_tool_bm25_20251119",
    "tool_search_tool_regex",
    "tool_search_tool_regex_20251119",
)


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _definition(description: str, properties: Json, required: list[str]) -> Json:
    schema = {"type": "object", "properties": properties, "required": required}
    return {"description": description, "input_schema": schema}


_BASH = _definition(
    "Runs a command in a bash shell. The shell keeps its state between calls.",
    {
        "command": _text("The command to run."),
        "restart": {"type": "boolean", "description": "Set it, with no command, to start a fresh shell."},
    },
    required=[],
)
_EDIT_COMMANDS = ["view", "create", "str_replace", "insert"]
_EDIT_ARGUMENTS = {
    "path": _text("The absolute path of a file, or for view also of a directory."),
    "view_range": {
        "type": "array",
        "items": {"type": "integer"},
        "description": "For view, optional: the first and the last line, counted from 1. -1 is the file's end.",
    },
    "file_text": _text("For create: the whole content of the file."),
    "old_str": _text("For str_replace: the exact text to replace, which must occur once in the file."),
    "new_str": _text("For str_replace: the text to put in its place."),
    "insert_line": {"type": "integer", "description": "For insert: the line to insert after. 0 is the file's start."},
}
_INSERT_TEXT = {"insert_text": _text("For insert: the text to insert.")}
# Older editors have no argument of its own for that text.
_INSERT_NEW_STR = {"new_str": _text("For str_replace: the text to put in its place. For insert: the text to insert.")}


def _editor(commands: list[str], insertion: Json) -> Json:
    properties = {"command": {"type": "string", "enum": commands}, **_EDIT_ARGUMENTS, **insertion}
    return _definition("Views, creates and edits text files.", properties, required=["command", "path"])


_MEMORY = _definition(
    "Keeps notes between conversations, as files under /memories. View that directory before you begin a task.",
    {
        "command": {"type": "string", "enum": [*_EDIT_COMMANDS, "delete", "rename"]},
        **_EDIT_ARGUMENTS,
        **_INSERT_TEXT,
        "path": _text("For all commands but rename: /memories, or a path under it."),
        "old_path": _text("For rename: the present path."),
        "new_path": _text("For rename: the new path."),
    },
    required=["command"],
)

# Those that the client runs, by their type.
CLIENT_TOOLS: dict[str, Json] = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "memory_20250818": _MEMORY,
    "text_editor_20241022": _editor([*_EDIT_COMMANDS, "undo_edit"], _INSERT_NEW_STR),
    "text_editor_20250124": _editor([*_EDIT_COMMANDS, "undo_edit"], _INSERT_NEW_STR),
    "text_editor_20250429": _editor(_EDIT_COMMANDS, _INSERT_NEW_STR),
    "text_editor_20250728": _editor(_EDIT_COMMANDS, _INSERT_TEXT),
}
