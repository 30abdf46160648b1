"""Compares the table of request fields with an SDK's own types."""

import types
import typing
from typing import get_args, get_origin

from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from tokenmill.protocol.fields.rules import Fate


def _leaves(annotation):
    """The words and object types that it allows, through unions and lists."""
    origin = get_origin(annotation)
    if hasattr(annotation, "__value__"):
        yield from _leaves(annotation.__value__)
    elif origin is typing.Literal:
        yield from (word for word in get_args(annotation) if isinstance(word, str))
    elif origin in (typing.Union, types.UnionType):
        for member in get_args(annotation):
            yield from _leaves(member)
    elif origin and get_args(annotation):
        yield from _leaves(get_args(annotation)[0])
    elif is_typeddict(annotation) or (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        yield annotation


def _fields(sdk_type):
    if is_typeddict(sdk_type):
        return get_type_hints(sdk_type)
    return {field.alias or name: field.annotation for name, field in sdk_type.model_fields.items()}


def missing(sdk_type, shape, prefix="", seen=frozenset()):
    """The paths of the fields, and `path=word` for the values, that the type has and the shape lacks."""
    if (sdk_type, shape) in seen:
        return set()
    seen |= {(sdk_type, shape)}
    fields = _fields(sdk_type)
    if prefix and "type" in shape.rows and "type" in fields:
        kinds = [shape.rows["type"].values.get(word) for word in _leaves(fields["type"])]
        if kinds and all(kind and kind.is_whole and not kind.read_as for kind in kinds):
            return set()

    lacking = set()
    for name, annotation in fields.items():
        rule = shape.rows.get(name)
        if rule is None:
            lacking.add(prefix + name)
            continue
        rule = shape.rows[rule.read_as] if rule.read_as else rule
        if rule.is_whole or rule.fate is not Fate.HONOURED:
            continue
        for leaf in _leaves(annotation):
            if isinstance(leaf, str):
                if leaf not in rule.values and leaf not in rule.neutral:
                    lacking.add(f"{prefix}{name}={leaf}")
            elif rule.shape:
                lacking |= missing(leaf, rule.shape, f"{prefix}{name}.", seen)
            else:
                lacking |= {f"{prefix}{name}.{inner}" for inner in _fields(leaf)}
    return lacking
