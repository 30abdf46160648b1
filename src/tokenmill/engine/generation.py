"""Follows requests through an engine, whether it runs in this process or another."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenmill.engine.choice import ChoiceWriter
from tokenmill.engine.jobs import Order
from tokenmill.engine.messages import Abort, Command, Output, Report
from tokenmill.errors import EngineError, TokenmillError
from tokenmill.results import Delta, Usage
from tokenmill.telemetry.timeline import Observer, Timeline
from tokenmill.text.tokenizer import Tokenizer

# A delta costs several times its token, so beyond this many untaken ones they are joined, up to this many tokens.
_BACKLOG = 32


class Generation:
    """One request's choices: `n` for each order, indexed in that order. Its owner takes the deltas."""

    def __init__(self, orders: Sequence[Order], arrived: float, on_change: Callable[[], None] = lambda: None) -> None:
        self.orders = orders
        self.on_change = on_change
        self.timelines = [
            Timeline(arrived, len(order.job.tokens), order.job.max_tokens) for order in orders for _ in order.job.seeds
        ]
        self.deltas: list[Delta] = []
        self.error: TokenmillError | None = None
        self.sequences: set[int] = set()
        """Those still in the engine."""
        self._last: dict[int, Delta] = {}

    def add(self, delta: Delta) -> None:
        last = self._last.get(delta.index)
        if last and len(self.deltas) >= _BACKLOG and len(last.token_ids) < _BACKLOG:
            last.text += delta.text
            last.token_ids += delta.token_ids
            last.logprobs += delta.logprobs
            last.finish_reason, last.stop_reason = delta.finish_reason, delta.stop_reason
        else:
            self.deltas.append(delta)
            self._last[delta.index] = delta

    def take(self) -> list[Delta]:
        deltas, self.deltas, self._last = self.deltas, [], {}
        return deltas

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = self.timelines[:: self.orders[0].params.n]
        return Usage(
            prompt_tokens=sum(timeline.prompt_tokens for timeline in firsts),
            cached_tokens=sum(timeline.cached_tokens for timeline in firsts),
            completion_tokens=sum(timeline.output_tokens for timeline in self.timelines),
        )


@dataclass(slots=True)
class _Route:
    generation: Generation
    writer: ChoiceWriter
    timeline: Timeline


class Tracker:
    def __init__(self, tokenizer: Tokenizer, send: Callable[[Command], None], observer: Observer) -> None:
        self._tokenizer = tokenizer
        self._send = send
        self._observer = observer
        self._routes: dict[int, _Route] = {}
        self._next_sequence = 0

    @property
    def open_sequences(self) -> int:
        return len(self._routes)

    def open(self, generation: Generation) -> None:
        for order in generation.orders:
            order.job.first_sequence = self._next_sequence
            for _ in order.job.seeds:
                index = len(generation.sequences)
                writer = ChoiceWriter(index, order, self._tokenizer)
                self._routes[self._next_sequence] = _Route(generation, writer, generation.timelines[index])
                generation.sequences.add(self._next_sequence)
                self._next_sequence += 1
            self._send(order.job)

    def close(self, generation: Generation, error: TokenmillError | None = None) -> None:
        """Stops whatever is left of a generation."""
        if not generation.sequences:
            return
        self._send(Abort(list(generation.sequences)))
        for sequence in list(generation.sequences):
            self._end(sequence, "error" if isinstance(error, EngineError) else "abort", time.monotonic())
        generation.error = error
        generation.on_change()

    def cut_short(self, generation: Generation) -> None:
        """Closes a generation, and ends each open choice with the text that it has."""
        generation.deltas += [self._routes[sequence].writer.cut_short() for sequence in sorted(generation.sequences)]
        self.close(generation)

    def close_all(self, error: TokenmillError) -> None:
        for generation in {route.generation for route in self._routes.values()}:
            self.close(generation, error)

    def deliver(self, report: Report) -> None:
        for sequence in report.preempted:
            if route := self._routes.get(sequence):
                route.timeline.preemptions += 1
        for output in report.outputs:
            # An aborted sequence may have run for another step.
            if route := self._routes.get(output.sequence):
                self._deliver(route, output, report)

    def _deliver(self, route: _Route, output: Output, report: Report) -> None:
        generation, timeline = route.generation, route.timeline
        if output.cached is not None:
            timeline.scheduled, timeline.cached_tokens = report.started, output.cached
            self._observer.scheduled(timeline)
        if output.finish == "error":
            self.close(generation, EngineError("The model gave logits that are not finite, or no token was allowed."))
            return
        delta = route.writer.write(output)
        if delta is None:
            return
        if delta.token_ids:
            self._observer.generated(timeline, len(delta.token_ids), report.ended)
            timeline.add_tokens(len(delta.token_ids), report.ended)
        if delta.finish_reason:
            self._end(output.sequence, delta.finish_reason, report.ended)
            if not output.finish:
                self._send(Abort([output.sequence]))
        generation.add(delta)
        generation.on_change()

    def _end(self, sequence: int, outcome: str, now: float) -> None:
        route = self._routes.pop(sequence)
        route.generation.sequences.remove(sequence)
        route.timeline.ended, route.timeline.outcome = now, outcome
        self._observer.ended(route.timeline)
