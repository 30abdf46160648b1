"""What an engine must know to guide a reply, as plain data."""

import msgspec

# One grammar serves a whole reply. A matcher is sent to the part that it needs by a label, which no model sees.
AT_START = b"0:"
AFTER_THOUGHT = b"1:"
# llguidance's mark for a token that stands for no text.
SPECIAL = b"\xff"


class GrammarSpec(msgspec.Struct, frozen=True):
    source: str
    triggers: dict[bytes, bytes]
    """For each head of a strict call, less its spaces, the label of what must follow.

    With triggers the rest of a reply is free. With none, the grammar covers the whole answer.
    """
    unenforced: list[str] = []
    """The request's path to each keyword that was left out of a tool that is not strict."""


class Ending(msgspec.Struct, frozen=True):
    """How a thought is ended by force."""

    after: bytes
    """It applies if the text so far ends with this."""
    choices: list[list[int]]
    """The model must write one of these."""


class Thought(msgspec.Struct, frozen=True):
    opener: bytes
    closer: bytes
    opener_tokens: list[int]
    """Empty if the prompt has closed a thought already."""
    opened: bool
    budget: int | None
    endings: list[Ending]
    prompt_end: bytes
    opener_marker: int | None = None
    """The token that does nothing but open a thought, if there is one."""


class Rules(msgspec.Struct, frozen=True):
    grammar: GrammarSpec | None
    thought: Thought | None


class Lexicon(msgspec.Struct, frozen=True):
    pieces: list[bytes]
    end_tokens: list[int]


class WantedCall(msgspec.Struct, frozen=True):
    name: str
    schema: str
    field: str
    strict: bool
    too_complex: bool = False
    """Whether compiling its schema has failed, so that it is held only to the format."""


class WantedOutput(msgspec.Struct, frozen=True):
    """What a grammar is built from. With an `answer`, or if calls are `required`, it covers the whole answer."""

    answer: tuple[str, str] | None
    """The kind of constraint, and its value in JSON."""
    calls: list[WantedCall]
    body: str
    layout: tuple[str, str, str]
    required: bool
    parallel: bool
    first_space: bool
    """Whether the tokenizer takes a reply's first space for its own."""
    begun: bool = False
    """Whether the prompt has started the answer."""
