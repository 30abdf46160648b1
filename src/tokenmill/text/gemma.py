"""Gemma 4's markers, and how it spells a value: with bare keys, and a token in place of a string's quotes."""

import json
import re
from collections.abc import Mapping

QUOTE = '<|"|>'
CALL_START = "<|tool_call>"
CALL_END = "<tool_call|>"
CALL_PREFIX = "call:"
RESULT_START = "<|tool_response>"
RESULT_END = "<tool_response|>"
CHANNEL_START = "<|channel>"
CHANNEL_END = "<channel|>"
MODEL_TURN = "<|turn>model\n"

THOUGHT_LABEL = "thought"
THOUGHT = (CHANNEL_START + THOUGHT_LABEL, CHANNEL_END)
CALL_MARKERS = (CALL_START, CALL_END, QUOTE)
MARKERS = (*CALL_MARKERS, CHANNEL_START, CHANNEL_END)
# Results go inside the model's turn, so a reply with calls ends where the first result would start.
LAST_TOKENS = ("<turn|>", RESULT_START)

# This pattern is read by both Python and llguidance.
BARE_KEY = r"""[^\x00-\x20:=,{}\[\]()<"']+"""


def sorted_keys(mapping: Mapping[str, object]) -> list[str]:
    """In the order of Jinja's dictsort, in which the template writes them and so the model has learnt them."""
    return sorted(mapping, key=str.lower)


def spell_key(key: str) -> str:
    if re.fullmatch(f"{BARE_KEY}(?: {BARE_KEY})*", key):
        return key
    return QUOTE + key + QUOTE


def spell_value(value: object) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, Mapping):
        members = [f"{spell_key(key)}:{spell_value(value[key])}" for key in sorted_keys(value)]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(spell_value, value)) + "]"
    return json.dumps(value)


def call_head(name: str) -> str:
    """A strict tool's grammar takes over from here."""
    return f"{CALL_START}{CALL_PREFIX}{name}{{"
