"""This replica's part in a prefill/decode handoff. `protocol/handoff.py` has what passes through the gateway."""

import hashlib
from collections.abc import Mapping

import msgspec

from tokenmill.backends.step import SampledToken
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.input_processor import ProcessedRequest
from tokenmill.frontend.request_state import PrefillResult, RequestState
from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.protocol.body import Body
from tokenmill.protocol.handoff import FIELD, HEADER, VERSION, Handoff, unseal
from tokenmill.protocol.resumption import Ticket
from tokenmill.results import Delta
from tokenmill.server.service import GenerationService
from tokenmill.telemetry.timeline import Transfer


class PrefillHandoff:
    """Does nothing for a request that is neither half of one."""

    def __init__(self, service: GenerationService, headers: Mapping[str, str]) -> None:
        self._service = service
        self._role = service.model.engine_config.role
        self.is_prefill = HEADER in headers
        """Whether this replica computes only the prompt and the first token."""
        if self.is_prefill and (headers[HEADER] != VERSION or service.settings.role != "prefill"):
            raise InvalidRequestError(f"{HEADER} needs the value {VERSION}, and a server with --role prefill.")
        self.received: Handoff | None = None
        """On a decode replica, what the prefill replica sent, if its signature is right."""
        self._had_field = False
        self._digest = ""

    def read(self, body: Body) -> None:
        """On any but a decode replica the field is left, and reported as ignored."""
        if not self._role or self._role.name != "decode":
            return
        sealed = body.take(FIELD)
        if sealed is not None:
            self._had_field = True
            self.received = unseal(sealed, self._role.key)

    def apply(self, prompts: list[ProcessedRequest]) -> None:
        request = prompts[0].engine_request
        params = prompts[0].params
        # Prompt logprobs cannot be handed on, and batch work gives way to streams wherever it is.
        shows_prompt = params.echo or params.prompt_logprobs is not None
        can_hand_off = len(prompts) == 1 and request.max_tokens and not shows_prompt and not params.is_batch
        if can_hand_off and (self.is_prefill or self.received):
            self._digest = self._digest_of(prompts[0])
        if self.is_prefill:
            request.max_tokens = 1
            # Its blocks must outlast those of prompts that were pulled long ago.
            request.eviction_priority = EvictionPriority.CONTINUING

    @property
    def is_declined(self) -> bool:
        return self.is_prefill and not self._digest

    def attach(self, state: RequestState) -> None:
        """Before the request goes to the engine."""
        for timeline in state.timelines:
            timeline.hands_off = self.is_prefill
        received = self.received
        if received and received.digest == self._digest:
            state.prefill_result = PrefillResult(first_tokens=received.draws, num_cached_tokens=received.cached_tokens)
            state.prompts[0].engine_request.kv_source = received.source
        elif self._had_field:
            difference = "model, drafter (--speculate), build, layout or API key" if received else "key"
            transfer = Transfer(0, outcome="mismatched", reason=f"the prefill server has another {difference}")
            self._service.engine.output_processor.record_transfer(state.timelines[0], transfer)

    def reply(self, state: RequestState, ticket: Ticket, own_host: str) -> dict[str, str]:
        """The prefill replica's answer. `own_host` is the address at which the gateway reached it."""
        assert self._role is not None
        deltas = sorted((delta for delta in state.take() if delta.token_ids), key=lambda delta: delta.index)
        handoff = Handoff(
            ticket=ticket,
            digest=self._digest,
            source=(self._service.settings.kv_transfer_address or own_host, self._service.engine.ready.transfer_port),
            draws=[_first_token(delta) for delta in deltas],
            cached_tokens=state.usage.cached_tokens,
        )
        return {FIELD: handoff.seal(self._role.key)}

    def _digest_of(self, prompt: ProcessedRequest) -> str:
        """Of all that decides the first token and the KV."""
        request = prompt.engine_request
        engine = self._service.model.engine_config.fingerprint + self._service.engine.ready.identity
        facts = (
            request.prompt_token_ids,
            request.tiles,
            request.sampling,
            request.seeds,
            request.min_tokens,
            sorted(request.stop_token_ids),
            request.rules,
        )
        return hashlib.sha256(msgspec.json.encode((engine, request.owner, request.cache_salt, facts))).hexdigest()


def _first_token(delta: Delta) -> SampledToken:
    if not delta.logprobs:
        return delta.token_ids[0], 0, []
    first = delta.logprobs[0]
    return delta.token_ids[0], first.logprob or 0, list(first.top)
