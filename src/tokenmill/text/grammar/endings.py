"""Spells the tokens that end a thought whose budget is spent, as the model's template would end it."""

from tokenmill.text import harmony
from tokenmill.text.grammar.rules import Ending
from tokenmill.text.reply import ReplyShape
from tokenmill.text.thought_layout import ThoughtLayout
from tokenmill.text.tokenizer import Tokenizer

# Cut off in mid-sentence, a model often goes on thinking after the closing tag, unless it reads that it has stopped.
WRAP_UP = "I am out of time to think, so I will give my final answer now."
# This one leaves room for a call.
WRAP_UP_WITH_TOOLS = "I am out of time to think, so I will reply now."


def thought_endings(tokenizer: Tokenizer, shape: ReplyShape, layout: ThoughtLayout) -> list[Ending]:
    """In the order in which they are tried. The last one fits any thought."""
    assert shape.thought is not None
    opener, closer = shape.thought
    sequels = _sequels(shape, layout)

    def ending(after: str, lead_in: str) -> Ending:
        return Ending(after=after.encode(), choices=[_spell(tokenizer, lead_in + closer + each) for each in sequels])

    # A thought that is still empty needs no wrapping up.
    before_closer = "" if layout.shares_newline else layout.before_closer
    endings = [
        ending(after=opener, lead_in=layout.after_opener + before_closer),
        ending(after=opener + layout.after_opener, lead_in=before_closer),
    ]

    # The budget may run out partway through the model's own closing tag.
    bare = ending(after=layout.before_closer, lead_in="")
    begun = b""
    for count, token in enumerate(bare.choices[0], 1):
        begun += tokenizer.pieces[token]
        if len(begun) >= len(closer):
            break
        # Longer matches go first.
        endings.insert(0, Ending(after=bare.after + begun, choices=[choice[count:] for choice in bare.choices]))

    # Harmony's next header leaves no doubt that the thought is over.
    if shape.in_harmony:
        return [*endings, bare]
    wrap_up = (WRAP_UP_WITH_TOOLS if shape.tools else WRAP_UP) + layout.before_closer
    return [
        *endings,
        ending(after="\n\n", lead_in=wrap_up),
        ending(after="\n", lead_in="\n" + wrap_up),
        ending(after="", lead_in="\n\n" + wrap_up),
    ]


def _sequels(shape: ReplyShape, layout: ThoughtLayout) -> list[str]:
    """What may be forced after the closing tag."""
    if not shape.in_harmony:
        return [layout.after_closer]
    # A grammar writes the next header itself. Without one, the model could open another thought.
    if shape.constrained:
        return [""]
    if shape.tools:
        return [harmony.ANSWER, harmony.COMMENTARY]
    return [harmony.ANSWER]


def _spell(tokenizer: Tokenizer, text: str) -> list[int]:
    """As in the middle of a reply. A digit stands for what came before, since it merges with no tag or newline."""
    tokens = tokenizer.encode(tokenizer.arm("0" + text))
    return tokens[len(tokenizer.encode("0")) :]
