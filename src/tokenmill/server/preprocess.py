"""From a request's body to prompts that are ready for the engine, with slow work kept off the event loop."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tokenmill.frontend.grammar_checker import NotBuilt
from tokenmill.frontend.input_processor import ProcessedRequest, cache_scope, process_request
from tokenmill.frontend.request_memory import collect_within
from tokenmill.params import Conversation
from tokenmill.protocol.body import Body
from tokenmill.protocol.metering import Tokens
from tokenmill.protocol.request import ApiRequest, renaming
from tokenmill.server.admission import Account, Claim
from tokenmill.server.exchange import Exchange, deadline
from tokenmill.server.handoff import PrefillHandoff
from tokenmill.server.resumption import StreamResumption
from tokenmill.server.service import GenerationService
from tokenmill.text.pictures import Picture

# Memory for each byte of a body. Parsed JSON is many small objects, but an image is the body and one string.
_PARSED_BYTES_PER_BYTE = 8
_IMAGE_BYTES_PER_BYTE = 2
_MAX_IGNORED_FIELDS = 32


class Preprocessor:
    """For one request."""

    def __init__(
        self, read_request: Callable[[Body], ApiRequest], service: GenerationService, exchange: Exchange, claim: Claim
    ) -> None:
        self._read_request = read_request
        self._service = service
        self._exchange = exchange
        self._claim = claim
        self.handoff = PrefillHandoff(service, exchange.request.headers)
        self.resumption = StreamResumption(exchange.request.headers, self.handoff, service.model.seeds)

    async def run(self, body: bytes) -> tuple[ApiRequest, list[ProcessedRequest]]:
        service = self._service
        request, pictures, prompts = await service.compute(len(body), partial(self._parse, body))
        if pictures:
            # It has its place in the queue while its images are encoded.
            num_bytes = min(_IMAGE_BYTES_PER_BYTE * len(body), service.admission.max_bytes // 2)
            self._claim.resize(num_bytes, request.params.n)
            async with deadline(request.params.timeout, self._exchange.record.arrived):
                prompts = await self._process_with_images(request, pictures)
        elif prompts is None:
            # Its grammar is new, so it may wait behind others' grammars.
            self._claim.resize(min(_PARSED_BYTES_PER_BYTE * len(body), service.admission.max_bytes))
            prompts = await service.compile(partial(self._process, request))
        self._exchange.report_truncated(sum(prompt.is_truncated for prompt in prompts))
        ignored = request.all_ignored(prompts[0].ignored_fields)[:_MAX_IGNORED_FIELDS]
        # The body's own objects are not counted from here on, so they must not be kept.
        return replace(request, prompts=(), ignored=ignored), prompts

    def _parse(self, body: bytes) -> tuple[ApiRequest, list[Picture], list[ProcessedRequest] | None]:
        """Also processes the prompts, unless they must wait for images or for a grammar."""
        service = self._service
        request = self.resumption.read(self._read_request, Body.parse(body))
        if self._exchange.caller:
            request = replace(request, params=request.params.model_copy(update={"user": self._exchange.caller}))
        params = request.params
        service.check_model(request.model)
        service.admission.check_size(len(request.prompts), params.n)
        self._claim.account = Account(batch=params.is_batch, tenant=self._claim.account.tenant, user=params.user or "")
        # Before the tokenizer runs, so that a flood costs little to refuse.
        service.admission.check_room(self._claim, 0, len(request.prompts) * params.n)
        with renaming(request.field_names):
            pictures = service.pictures_in(request.prompts[0])
        if pictures:
            return request, pictures, None
        try:
            return request, [], self._process(request, may_wait=False)
        except NotBuilt:
            return request, [], None

    def _process(self, request: ApiRequest, may_wait: bool = True) -> list[ProcessedRequest]:
        model = self._service.model
        owner = self._exchange.owner
        tenant = self._claim.account.tenant
        with renaming(request.field_names):
            prompts = collect_within(
                self._service.admission.max_bytes,
                (process_request(model, prompt, request.params, owner, tenant, may_wait) for prompt in request.prompts),
            )
            for prompt in prompts:
                prompt.engine_request.gateway_caller = self._exchange.caller
            self.handoff.apply(prompts)
            return self.resumption.apply(model, prompts)

    async def _process_with_images(self, request: ApiRequest, pictures: list[Picture]) -> list[ProcessedRequest]:
        multimodal = self._service.multimodal
        [conversation] = request.prompts
        assert multimodal is not None
        assert isinstance(conversation, Conversation)
        scope = cache_scope(self._exchange.owner, request.params.cache_salt)
        with renaming(request.field_names):
            inputs = await multimodal.load(conversation, pictures, scope, self._claim)
        prompts = await self._service.compile(partial(self._process, replace(request, prompts=[inputs.conversation])))
        # Encoding its images is most of the work on such a prompt, so from here on it is billed.
        self._exchange.count_tokens = partial(Tokens, prompt=len(prompts[0].engine_request.prompt_token_ids))
        await multimodal.encode(inputs, prompts[0], self._claim)
        self._exchange.record.details |= inputs.details()
        return prompts
