"""Lists the calls that a forward pass makes, without computing anything."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.backends.ops import Forward


@dataclass(frozen=True, eq=False)
class Call:
    """A call of an op. It also stands for the tensor that the op returns."""

    op: str
    arguments: tuple[Any, ...]


class _Tracer:
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __getattr__(self, op: str) -> Callable[..., Call]:
        def record(*arguments: Any, **named: Any) -> Call:
            self.calls.append(Call(op, (*arguments, *named.values())))
            return self.calls[-1]

        return record

    def split(self, x: Call, widths: Sequence[int]) -> list[Call]:
        self.calls.append(Call("split", (x, widths)))
        return [self.calls[-1]] * len(widths)


def trace(forward: Forward) -> list[Call]:
    tracer = _Tracer()
    forward(tracer)
    return tracer.calls


def together(forwards: Sequence[Forward]) -> Forward:
    """For tracing the passes that share one cache. The first to use a place in it decides that place's kind."""

    def run_all(ops: Any) -> None:
        for forward in forwards:
            forward(ops)

    return run_all


def head_of(forward: Forward) -> Any:
    """The matrix whose product becomes the logits, or None if the pass ends otherwise."""
    call = trace(forward)[-1]
    while call.op in ("softcap", "all_gather"):
        call = call.arguments[0]
    if call.op == "linear":
        return call.arguments[1]
    return None
