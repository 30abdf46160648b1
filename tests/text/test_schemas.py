"""Which values a schema's grammar accepts."""

import itertools
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tokenmill.text.grammar.schemas import can_start_with, enforceable, rule


def _accepts(schema, text):
    return can_start_with("start: " + rule(enforceable(schema, "", "")) + ' "!"', f"{text}!")


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_bounds_hold_at_their_very_edges(kind):
    edges = [-(2**63), -1, -0.5, 0, 0.1, 0.5, 1, 100, 2**63]
    values = [-1, -0.5, -0.25, 0, 0.0, 0.05, 0.1, 0.5, 0.75, 1, 1.0, 7, 100, 101]
    keywords = itertools.product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
    for names, bounds in itertools.product(keywords, itertools.combinations(edges, 2)):
        schema = {"type": kind, **dict(zip(names, bounds, strict=True))}
        valid = [value for value in values if jsonschema.Draft202012Validator(schema).is_valid(value)]
        if valid:
            accepted = [value for value in values if _accepts(schema, value)]
            assert set(accepted) == set(valid), schema


def test_zods_optional_values_are_accepted():
    assert _accepts({"anyOf": [{"not": {}}, {"type": "integer"}]}, 7)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    share: float = pydantic.Field(gt=0, le=0.5)


class Pack(pydantic.BaseModel):
    kind: Literal["pack"]
    members: list[Annotated["Cat | Pack", pydantic.Field(discriminator="kind")]] = []


def test_pydantics_recursive_tagged_unions_are_enforced():
    schema, text = Pack.model_json_schema(), '{"kind": "pack", "members": [{"kind": "cat", "share": %s}]}'
    assert [_accepts(schema, text % share) for share in ("0.25", "0")] == [True, False]
    assert not _accepts(schema, '{"kind": "pack", "members": [{"share": 0.25}]}')
