"""The grammar of LFM2's arguments: Python's keywords, each with a value in JSON."""

from tokenmill.text.grammar.members import Define, GiveUp, Member, list_properties, separated
from tokenmill.text.grammar.schemas import rule, within
from tokenmill.text.schema import Json
from tokenmill.text.tools.calls import spell_json
from tokenmill.text.tools.keyword_calls import PYTHON_KEY, spell_keyword


def keyword_arguments(schema: Json, define: Define, give_up: GiveUp, strict: bool) -> str:
    """From the opening bracket to the closing one."""
    listed = list_properties(schema, lambda path, reason: give_up(path, f"in this model's calls, {reason}"), strict)
    members = []
    for key, value in listed.properties.items():
        body = f"{spell_json(spell_keyword(key))} {define(rule(within(value, schema)), 'j')}"
        members.append(Member(body=body, is_required=key in listed.required))
    other = None
    if listed.takes_others:
        other = f"/{PYTHON_KEY}=/ {define(rule({}), 'j')}"
    inside = separated(members, other, '", "', define)
    return f'"(" {inside} ")"'
