"""Rewrites a conversation into what its template can show.

Each rule looks only backwards or within one turn, so that a longer conversation still starts with the same text.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenmill.text.budget import current
from tokenmill.text.dialect import Dialect
from tokenmill.text.messages import Message
from tokenmill.text.tools.calls import spell_json
from tokenmill.text.tools.formats import CallFormat

_TOOL_PROMPT = """\
You can call functions. You have access to the following tools:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format and with no other text, using the right type for each value:
{example}"""
_PLAIN_ANSWER = "Once you have the results, answer the user in plain words. If no tool is needed, answer at once."
# A small model copies any tag that results come in, and without the reminder it repeats its call.
_RESULT = "The tool returned:\n{}"
_AFTER_RESULTS = "Use this to answer, unless you still need something else."
_AFTER_RESULTS_IN_FORMAT = (
    "Use this to give your final answer in the required format, unless you still need something else."
)
# Stands for a turn that a template insists on, and that the conversation lacks.
_FILLER = "..."


def tool_prompt(definitions: Sequence[Mapping[str, Any]], form: CallFormat, has_answer_format: bool) -> str:
    example = form.spell([("function_name", {"argument1": "value1", "argument2": "value2"})])
    prompt = _TOOL_PROMPT.format(tools=spell_json(definitions), example=example)
    return prompt if has_answer_format else f"{prompt}\n\n{_PLAIN_ANSWER}"


def arrange(
    messages: list[Message], dialect: Dialect, merge_turns: bool, instructions: str, answer_format: str
) -> list[Message]:
    """`instructions` and `answer_format` join the system message. The given messages are left as they are."""
    instructions = "\n\n".join(filter(None, (instructions, answer_format)))
    messages = [message.copy() for message in messages]
    if merge_turns or not dialect.notes:
        messages = _fold_notes(messages, merge_turns)
    if instructions and messages[0]["role"] == "system":
        _extend(messages[0], instructions)
    elif instructions:
        messages.insert(0, {"role": "system", "content": instructions})

    if dialect.calls and not dialect.parallel:
        messages = list(_one_call_a_turn(messages))
    unpaired = set() if dialect.any_order else _unpaired(messages)
    if unpaired:
        as_text = replace(dialect, calls=False, results=False)
    else:
        as_text = dialect

    arranged: list[Message] = []
    recast = False
    for position, (message, following) in enumerate(zip(messages, [*messages[1:], None], strict=True)):
        role = message["role"]
        after_recast = recast
        _fit(message, as_text if position in unpaired else dialect)
        is_last_result = role == "tool" and not (following and following["role"] == "tool")
        if is_last_result and answer_format and (message["role"] == "user" or not dialect.calls):
            _extend(message, _AFTER_RESULTS_IN_FORMAT)
        elif is_last_result and message["role"] == "user":
            _extend(message, _AFTER_RESULTS)
        recast = message["role"] != role
        # Many templates insist that roles alternate.
        if (recast or after_recast) and arranged and arranged[-1]["role"] == message["role"] == "user":
            _extend(arranged[-1], message["content"], "\n" if role == "tool" else "\n\n")
        else:
            arranged.append(message)
    if not dialect.any_order:
        arranged = _alternate(arranged)
    if dialect.system_needs_last_user:
        _move_system_to_last_user(arranged)
    return arranged


def dropped_preambles(messages: list[Message], dialect: Dialect) -> list[int]:
    """The positions of the messages whose text the template would drop, because they also have calls."""
    if dialect.preambles == "always":
        return []
    end = len(messages)
    if dialect.preambles == "until_answered":
        while end and (messages[end - 1]["role"] != "assistant" or "tool_calls" in messages[end - 1]):
            end -= 1
    return [position for position in range(end) if "tool_calls" in messages[position] and messages[position]["content"]]


def with_embedded_results(messages: list[Message]) -> list[Message]:
    """Moves results into the `tool_responses` of the message that has their calls."""
    embedded: list[Message] = []
    names: dict[str, str] = {}
    for message in messages:
        if message["role"] != "tool":
            names = {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
            embedded.append(message | {"tool_responses": []} if names else message)
        elif names:
            name = names.get(message.get("tool_call_id", "")) or message.get("name", "unknown")
            embedded[-1]["tool_responses"].append({"name": name, "response": message["content"]})
        else:
            embedded.append(message)
    return embedded


def _unpaired(messages: list[Message]) -> set[int]:
    """The positions of calls and results that do not match one for one."""
    unpaired: set[int] = set()
    starts = [position for position, message in enumerate(messages) if message["role"] != "tool" or position == 0]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        num_results = sum(message["role"] == "tool" for message in messages[start:end])
        if len(messages[start].get("tool_calls", ())) != num_results:
            unpaired.update(range(start, end))
    return unpaired


def _alternate(messages: list[Message]) -> list[Message]:
    """The order that strict templates insist on: a user first, no role twice, and an answer after results."""
    turns: list[Message] = []
    for message in messages:
        role = message["role"]
        last_role = turns[-1]["role"] if turns else "system"
        if role == last_role and role in ("user", "assistant"):
            earlier = turns.pop()
            _extend(earlier, message["content"])
            message = earlier | message | {"content": earlier["content"]}
        elif role == "assistant" and last_role == "system":
            turns.append({"role": "user", "content": _FILLER})
        elif role == "user" and last_role == "tool":
            turns.append({"role": "assistant", "content": _FILLER})
        turns.append(message)
    for turn in turns:
        if turn["role"] in ("user", "assistant") and not turn["content"] and "tool_calls" not in turn:
            turn["content"] = _FILLER
    return turns


def _move_system_to_last_user(messages: list[Message]) -> None:
    """That is where the template had it when the user's turn was the last, so the prompt's start stays as it was."""
    users = [message for message in messages if message["role"] == "user"]
    if messages[0]["role"] == "system" and users and messages[-1] is not users[-1]:
        system = messages.pop(0)
        _extend(system, users[-1]["content"])
        users[-1]["content"] = system["content"]


def _extend(message: Message, text: str, gap: str = "\n\n") -> None:
    # Joining thousands of turns copies the text each time.
    current.get().tick()
    message["content"] = gap.join(filter(None, (message["content"], text)))


def _fold_notes(messages: list[Message], merge_turns: bool) -> list[Message]:
    """A later system message joins the turn beside it. At the top it would change the prompt's start each time,
    and as a turn of its own it would come between a model and what it is to answer.
    """
    folded: list[Message] = []
    note: Message | None = None
    for message in messages:
        role = message["role"]
        last = folded[-1]["role"] if folded else None
        if role == "system" and last == "assistant":
            note = note or {"role": "user", "content": ""}
            _extend(note, message["content"])
        elif last and (role == "system" or (merge_turns and role == last == "user")):
            _extend(folded[-1], message["content"])
        else:
            if note and role == "assistant":
                folded.append(note)
            elif note:
                _extend(note, message["content"])
                message["content"] = note["content"]
            folded.append(message)
            note = None
    if note:
        return [*folded, note]
    return folded


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Puts each of a turn's calls just before its result."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            current.get().tick()
            ids = [turn["tool_calls"][0]["id"] for turn in waiting]
            yield waiting.pop(ids.index(message["tool_call_id"]) if message.get("tool_call_id") in ids else 0)
        elif waiting:
            yield from waiting
            waiting = []
        calls = message.get("tool_calls", ())
        if len(calls) > 1:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            waiting[0] = message | {"tool_calls": calls[:1]}
        else:
            yield message
    yield from waiting


def _fit(message: Message, dialect: Dialect) -> None:
    thought = message.pop("reasoning_content", None)
    if thought is not None:
        message[dialect.thought_key or "reasoning_content"] = thought
    if "tool_calls" in message and not dialect.calls:
        functions = [call["function"] for call in message.pop("tool_calls")]
        _extend(message, dialect.format.spell([(each["name"], each["arguments"]) for each in functions]), "\n")
    if "tool_calls" in message and (dialect.short_ids or dialect.text_arguments):
        message["tool_calls"] = [_fit_call(call, dialect) for call in message["tool_calls"]]
    if message["role"] == "tool" and not dialect.results:
        message |= {"role": "user", "content": _RESULT.format(message["content"])}
    elif message["role"] == "tool" and dialect.short_ids:
        message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
    elif message["role"] == "system" and not dialect.system:
        message["role"] = "user"


def _fit_call(call: Message, dialect: Dialect) -> Message:
    if dialect.short_ids:
        call = call | {"id": _short_id(call["id"])}
    if dialect.text_arguments:
        call = call | {"function": call["function"] | {"arguments": spell_json(call["function"]["arguments"])}}
    return call


def _short_id(given: str) -> str:
    """Older Mistral templates insist on nine letters or digits."""
    if len(given) == 9:
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
