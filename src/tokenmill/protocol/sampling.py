"""Reads the fields that say how to generate, which all APIs share."""

from collections.abc import Mapping
from typing import cast

from tokenmill.errors import InvalidRequestError
from tokenmill.params import EFFORTS, Effort, SamplingParams
from tokenmill.protocol.body import Body, whole_if_exact
from tokenmill.protocol.request import renaming

# The constraints of vLLM's older releases, SGLang and llama.cpp, each with its kind in `structured_outputs`.
_CONSTRAINT_KINDS = {
    "guided_json": "json",
    "json_schema": "json",
    "guided_regex": "regex",
    "regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "grammar": "grammar",
    "ebnf": "grammar",
}


class SamplingFields:
    """Collects `SamplingParams`, and remembers what the request called each."""

    def __init__(self, body: Body, names: Mapping[str, str]) -> None:
        self.names = dict(names)
        self._values: dict[str, object] = {}
        for name in SamplingParams.model_fields:
            self.move(body, name, name)
        for name, kind in _CONSTRAINT_KINDS.items():
            if name in body:
                self.constrain(kind, body.take(name), body.path(name))

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def move(self, body: Body, theirs: str, ours: str) -> None:
        if theirs in body:
            self.set(ours, body.take(theirs), body.path(theirs))

    def set(self, name: str, value: object, field: str) -> None:
        self._values[name] = whole_if_exact(value)
        self.names[name] = field

    def constrain(self, kind: str, value: object, field: str) -> None:
        if self._values.get("structured_outputs"):
            raise InvalidRequestError("cannot be combined with another constraint on the reply", field)
        self.set("structured_outputs", {kind: value}, field)
        self.names[f"structured_outputs.{kind}"] = field

    def read_format(self, form: Body, holder: Body | None = None) -> None:
        """A format of type text, json_object or json_schema. The schema is in `holder`, or in the format itself."""
        if holder is None or "schema" in form:
            holder = form
        if not form.unread():
            return
        match form.choice("type", ("text", "json_object", "json_schema")):
            case "json_schema":
                self.constrain("json", holder.required("schema", dict), holder.path("schema"))
            case "json_object" if "schema" in form:
                self.constrain("json", form.required("schema", dict), form.path("schema"))
            case "json_object":
                self.constrain("json_object", True, form.path("type"))
            case None:
                raise InvalidRequestError("is required", form.path("type"))

    def params(self, min_max_tokens: int = 1) -> SamplingParams:
        max_tokens = self._values.get("max_tokens")
        with renaming(self.names):
            if type(max_tokens) is int and max_tokens < min_max_tokens:
                raise InvalidRequestError(f"should be at least {min_max_tokens}, not {max_tokens}", "max_tokens")
            return SamplingParams(**self._values)


def read_effort(body: Body, name: str) -> Effort | None:
    return cast(Effort | None, body.choice(name, EFFORTS))
