"""Runs the parser of thoughts and tool calls."""

import json

from tokenmill.text.reply import ReplyParser, ReplyPart, ReplyShape, Tags

THINK = Tags("<think>", "</think>")


def read_reply(pieces, form, tools, opened=False, cut=False, constrained=False, tags=THINK):
    """What the reply holds, in order, and the number of calls that could not be read."""
    parser, found = ReplyParser(ReplyShape(tags, opened, form, tools, constrained)), []
    for part, text in [*(event for piece in pieces for event in parser.feed(piece)), *parser.finish(cut)]:
        if part is ReplyPart.CALL:
            found.append((text, ""))
        elif part in (ReplyPart.THOUGHT, ReplyPart.TEXT) and (not found or found[-1][0] != part.name.lower()):
            found.append((part.name.lower(), text))
        else:
            kind, joined = found[-1][0], found[-1][1] + text
            broken = part in (ReplyPart.CUT, ReplyPart.MALFORMED)
            found[-1] = (
                part.name.lower() if broken else kind,
                json.loads(joined) if part is ReplyPart.FINISHED else joined,
            )
    return found, parser.unparsed


def parse_reply(text, form, tools, **options):
    """Also checks that no way of splitting the text changes the result."""
    whole = read_reply([text], form, tools, **options)
    assert read_reply(text, form, tools, **options) == whole
    for at in range(len(text)):
        assert read_reply([text[:at], text[at:]], form, tools, **options) == whole
    return whole
