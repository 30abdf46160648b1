"""Turns one sequence's draws into text, and applies the rules that need text."""

from tokenmill.backends.step import Draw
from tokenmill.engine.jobs import Order
from tokenmill.engine.messages import Output
from tokenmill.results import Delta, FinishReason, TokenLogprob
from tokenmill.text.decoding import IncrementalDecoder, StopStrings
from tokenmill.text.tokenizer import Tokenizer

# A character has at most four bytes, so this many tokens hold any that a prompt leaves unfinished.
_PRIMING_TOKENS = 4


class ChoiceWriter:
    def __init__(self, index: int, order: Order, tokenizer: Tokenizer) -> None:
        self.generated = 0
        self._index = index
        self._order = order
        self._params = params = order.params
        self._decoder = IncrementalDecoder(tokenizer)
        self._stops = StopStrings(params.stop, params.include_stop_str_in_output)
        self._length = 0
        self._echo_due = params.echo
        self._unscored = len(order.job.tokens) - 1 if order.job.sampling.prompt_logprobs is not None else 0
        self._scores: list[Draw] = []
        # A continuation keeps its first space, while an assistant's turn starts a text of its own.
        if not params.echo and order.continues:
            for token in order.job.tokens[-_PRIMING_TOKENS:]:
                self._decoder.add(token, params.skip_special_tokens)

    def write(self, output: Output) -> Delta | None:
        """The delta for this output, if it has anything to show. The delta says whether the choice has ended."""
        draws = output.draws
        if self._unscored:
            scores, draws = draws[: self._unscored], draws[self._unscored :]
            self._scores += scores
            self._unscored -= len(scores)
        if not draws and not output.finish:
            return None

        delta = Delta(self._index, "", [], [])
        if self._echo_due:
            self._echo(delta)
        for count, (token, logprob, top) in enumerate(draws, 1):
            self.generated += 1
            delta.token_ids.append(token)
            if self._params.logprobs is not None:
                delta.logprobs.append(TokenLogprob(token, logprob, top, self._length))
            ends = output.finish == "stop" and count == len(draws)
            if ends and token in self._params.stop_token_ids:
                delta.stop_reason = token
            if ends and not self._params.include_stop_str_in_output:
                break
            if self._add_text(delta, self._decoder.add(token, self._params.skip_special_tokens)):
                return delta
        return self._finish(delta, output.finish) if output.finish in ("stop", "length") else delta

    def cut_short(self) -> Delta:
        return self._finish(Delta(self._index, "", [], []), "timeout")

    def _add_text(self, delta: Delta, text: str) -> bool:
        """Returns whether a stop string ended the choice."""
        self._length += len(text)
        if not self._params.stop:
            delta.text += text
            return False
        text, stop = self._stops.add(text, active=self.generated >= self._params.min_tokens)
        delta.text += text
        if stop is not None:
            delta.finish_reason, delta.stop_reason = "stop", stop
        return stop is not None

    def _finish(self, delta: Delta, reason: FinishReason) -> Delta:
        if not self._add_text(delta, self._decoder.flush()):
            delta.text += self._stops.flush()
            delta.finish_reason = reason
        return delta

    def _echo(self, delta: Delta) -> None:
        tokens = self._order.job.tokens
        pieces = [self._decoder.add(token, skip_special=False) for token in tokens]
        decoded = "".join(pieces)
        # The caller's own text comes back as it was, without what the tokenizer put in front of it.
        given = self._order.echo_text or decoded
        if self._params.logprobs is not None:
            offset = len(given) - len(decoded)
            scores = [(tokens[0], None, []), *self._scores]
            for (token, logprob, top), piece in zip(scores, pieces, strict=True):
                delta.logprobs.append(TokenLogprob(token, logprob, top, max(0, offset)))
                offset += len(piece)
        delta.text, self._length = given, len(given)
        self._echo_due, self._scores = False, []
