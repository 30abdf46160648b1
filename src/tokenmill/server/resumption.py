"""This replica's part in a stream that a gateway may resume on another. `protocol/resumption.py` has the format."""

import random
from collections.abc import Callable, Mapping
from dataclasses import replace

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.input_processor import ProcessedRequest
from tokenmill.frontend.served_model import ServedModel
from tokenmill.params import Conversation
from tokenmill.protocol.body import Body
from tokenmill.protocol.request import ApiRequest
from tokenmill.protocol.resumption import FIELD, HEADER, VERSION, Resume, Ticket, digest, read_resume
from tokenmill.server.handoff import PrefillHandoff
from tokenmill.text.prompts import check_token_ids


class StreamResumption:
    """A handoff uses the same ticket, so that both of its replicas see the same request."""

    ticket: Ticket
    resume: Resume | None
    """What the client has had already, if another replica began the stream."""

    def __init__(self, headers: Mapping[str, str], handoff: PrefillHandoff, seeds: random.Random) -> None:
        self._seeds = seeds
        self._handoff = handoff
        self.is_resumable = headers.get(HEADER) == VERSION

    def read(self, read_request: Callable[[Body], ApiRequest], body: Body) -> ApiRequest:
        handoff = self._handoff
        self.ticket, self.resume = read_resume(body)
        if not self.resume:
            handoff.read(body)
        if handoff.received:
            self.ticket = handoff.received.ticket
        request = read_request(body)
        if handoff.is_prefill:
            request = replace(request, stream=False)
        # An echoed prompt's logprobs are not tokens of the reply, so no mark could account for them.
        if not request.stream or request.params.echo:
            self.is_resumable = False
        if self.resume and not self.is_resumable:
            raise InvalidRequestError(f"needs a stream with no echo, and the header {HEADER}: {VERSION}", FIELD)
        if self.is_resumable or handoff.is_prefill or handoff.received:
            return self._made_repeatable(request)
        return request

    def apply(self, model: ServedModel, prompts: list[ProcessedRequest]) -> list[ProcessedRequest]:
        if not self.is_resumable:
            return prompts
        engine = f"{model.engine_config.fingerprint} {model.commit} {model.weight_bytes} {model.defaults.sampling}"
        own_digest = digest(engine, (prompt.engine_request.marked for prompt in prompts))
        if self.resume:
            if own_digest != self.ticket.digest:
                reason = "this replica's model, kernels or template differ from those that began the reply"
                raise InvalidRequestError(reason, FIELD, "cannot_resume")
            _add_resumed_tokens(self.resume, prompts, model.vocab_size)
        self.ticket.digest = own_digest
        return [replace(prompt, nonce=self.ticket.nonce) for prompt in prompts]

    def _made_repeatable(self, request: ApiRequest) -> ApiRequest:
        """Takes the seed, and the date that a chat template may show, from the ticket."""
        params = request.params
        if params.seed in (None, -1):
            # The replica that begins a reply draws its seed, so that --seed counts.
            if not self.resume and not self._handoff.received:
                self.ticket.seed = self._seeds.getrandbits(64)
            params = params.model_copy(update={"seed": self.ticket.seed})
        now = self.ticket.now
        prompts = [replace(each, now=now) if isinstance(each, Conversation) else each for each in request.prompts]
        return replace(request, prompts=prompts, params=params)


def _add_resumed_tokens(resume: Resume, prompts: list[ProcessedRequest], vocab_size: int) -> None:
    for index, token_ids in resume.tokens.items():
        prompt_index, choice = divmod(index, prompts[0].params.n)
        if not 0 <= prompt_index < len(prompts) or len(token_ids) > prompts[prompt_index].engine_request.max_tokens:
            raise InvalidRequestError("has more than the request allows here", FIELD, "cannot_resume")
        check_token_ids(token_ids, vocab_size, FIELD)
        prompts[prompt_index].engine_request.resumed_token_ids[choice] = token_ids
