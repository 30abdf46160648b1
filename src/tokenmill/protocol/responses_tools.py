"""Presents the Responses API's tools as plain functions, and remembers what each really is."""

from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill.errors import InvalidRequestError
from tokenmill.params import Tool, ToolUse
from tokenmill.protocol.body import Body
from tokenmill.protocol.custom_tools import TEXT_INPUT, describe_grammar
from tokenmill.protocol.tool_callers import refuse_indirect_tool
from tokenmill.text.tools.definitions import choose, make_tool

TOOL_SEARCH = "tool_search"
_NAMED_KINDS = ("function", "custom", "namespace")


class ToolOrigin(NamedTuple):
    name: str
    namespace: str | None
    kind: str
    """function, custom or tool_search."""


def flat_name(item: Body) -> str:
    return _join(item.optional("namespace", str), item.required("name", str))


def _join(namespace: str | None, name: str) -> str:
    if namespace:
        return f"{namespace.removesuffix('__')}__{name}"
    return name


class Toolbox:
    """The request's own tools, and those that its items add and remove."""

    def __init__(self, body: Body) -> None:
        self.origins: dict[str, ToolOrigin] = {}
        self.ignored: list[str] = []
        self.served: list[dict[str, Any]] = []
        """As a response repeats them."""
        self._tools: dict[str, Tool] = {}
        self._removed: set[str] = set()
        for entry in body.objects("tools"):
            given = entry.remaining()
            tools = self._read(entry, listed=True)
            for tool in tools:
                if self._tools.setdefault(tool.name, tool) is not tool:
                    raise InvalidRequestError(f"two tools are named {tool.name}", "tools")
            if given["type"] == "function":
                self.served.append({"description": None, "parameters": None, "strict": False} | given)
            elif tools:
                self.served.append(given)

    def add(self, entries: list[Body], listed: bool) -> list[Tool]:
        """A tool that is not `listed` is left to its item to describe, so that the prompt's start stays as it is."""
        added = []
        for entry in entries:
            if "reference" in entry:
                names = self._referred_names(entry.section("reference"))
                added += [self._tools[name] for name in names if name in self._tools]
                continue
            if "type" not in entry and "definition" in entry:
                entry = entry.section("definition")
            for tool in self._read(entry, listed):
                known = self._tools.get(tool.name)
                if known and known.listed:
                    tool = replace(tool, listed=True)
                self._tools[tool.name] = tool
                added.append(tool)
        self._removed.difference_update(tool.name for tool in added)
        return added

    def remove(self, references: list[Body] | None) -> list[str]:
        """None stands for all."""
        if references is None:
            names = list(self._tools)
        else:
            names = [name for reference in references for name in self._referred_names(reference)]
        self._removed.update(names)
        return names

    def use(self, choice: object, parallel: bool) -> ToolUse:
        tools = list(self._tools.values())
        if not isinstance(choice, dict):
            return choose(tools, choice, [name for name in self._tools if name not in self._removed], parallel)
        named = Body(choice, "tool_choice.")
        if named.peek("type") != "allowed_tools":
            return choose(tools, "required", self._names(named), False)
        names = [name for entry in named.objects("tools") for name in self._referred_names(entry)]
        return choose(tools, named.take("mode") or "auto", names, parallel)

    def _referred_names(self, reference: Body) -> list[str]:
        """None for a tool that is not served."""
        if reference.peek("type") == TOOL_SEARCH and TOOL_SEARCH in self._tools:
            return [TOOL_SEARCH]
        if reference.peek("type") not in _NAMED_KINDS:
            return []
        return self._names(reference)

    def _names(self, entry: Body) -> list[str]:
        if entry.choice("type", _NAMED_KINDS) != "namespace":
            return [flat_name(entry)]
        namespace = entry.required("name", str)
        return [name for name, origin in self.origins.items() if origin.namespace == namespace]

    def _read(self, entry: Body, listed: bool, namespace: str | None = None, preface: str | None = None) -> list[Tool]:
        kind = entry.required("type", str)
        if kind == "namespace" and namespace is None:
            namespace = entry.required("name", str)
            preface = entry.optional("description", str)
            tools: list[Tool] = []
            for inner in entry.objects("tools"):
                tools += self._read(inner, listed, namespace, None if tools else preface)
            return tools
        if kind == TOOL_SEARCH and entry.peek("execution") == "client":
            name = TOOL_SEARCH
        elif kind in ("function", "custom"):
            name = entry.required("name", str)
        else:
            self.ignored.append(entry.field)
            return []
        if not name:
            raise InvalidRequestError("is empty", entry.path("name"))
        refuse_indirect_tool(entry)

        texts = [preface, entry.optional("description", str)]
        form = entry.section("format")
        if form.peek("type") == "grammar":
            texts.append(describe_grammar(form))
            self.ignored.append(form.field)
        fields = {
            "name": _join(namespace, name),
            "description": "\n".join(filter(None, texts)) or None,
            "parameters": TEXT_INPUT if kind == "custom" else entry.take("parameters"),
            "strict": entry.take("strict"),
        }
        tool = make_tool(fields, entry.field, listed=listed)
        self.origins[tool.name] = ToolOrigin(name=name, namespace=namespace, kind=kind)
        return [tool]
