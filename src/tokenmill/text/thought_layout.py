"""Learns from a chat template which newlines stand around a thought's tags.

A model that is handed a closing tag without the newlines it was trained on may start a new turn, or go on thinking.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.text import gemma

_QUESTION = {"role": "user", "content": "810417"}
_THOUGHT = "820417"
_ANSWER = "830417"
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
# The reply parser and the grammars take at most two newlines for the format's own.
_NEWLINES = "(\n{0,2})"


@dataclass(frozen=True)
class ThoughtLayout:
    after_opener: str = ""
    before_closer: str = ""
    after_closer: str = ""
    shares_newline: bool = False
    """Whether an empty thought has just one newline between its tags."""


# DeepSeek-R1's layout, which models that use <think> follow unless their template shows another.
_USUAL_THINK = ThoughtLayout(after_opener="\n", before_closer="\n", after_closer="\n\n")
# Most of Gemma 4's templates show a past thought only beside a call.
_GEMMA = ThoughtLayout(after_opener="\n", before_closer="\n", shares_newline=True)


def learn_layout(render: Callable[..., str], tags: tuple[str, str] | None) -> ThoughtLayout:
    """`render` takes messages and template variables, and returns nothing if the template refuses them."""
    if tags is None:
        return ThoughtLayout()
    if tags == gemma.THOUGHT:
        return _GEMMA
    opener, closer = map(re.escape, tags)

    past_thought = re.compile(f"{opener}{_NEWLINES}{_THOUGHT}{_NEWLINES}{closer}{_NEWLINES}")
    for key in _THOUGHT_KEYS:
        turn = {"role": "assistant", "content": _ANSWER, key: _THOUGHT}
        match = past_thought.search(render([_QUESTION, turn], enable_thinking=True))
        if match:
            return ThoughtLayout(after_opener=match[1], before_closer=match[2], after_closer=match[3])

    # With thinking off, a template may write an empty thought, or only its end.
    empty_thought = re.compile(f"(?:{opener}(\n?)(\n?))?{closer}{_NEWLINES}\\Z")
    match = empty_thought.search(render([_QUESTION], enable_thinking=False))
    if match:
        return ThoughtLayout(after_opener=match[1] or "", before_closer=match[2] or "", after_closer=match[3])

    if tags[0] == "<think>":
        return _USUAL_THINK
    return ThoughtLayout()
