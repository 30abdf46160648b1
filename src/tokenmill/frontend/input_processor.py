"""Tokenizes a request, checks it against the model and fills in its defaults, so nothing invalid reaches the engine."""

import hashlib
import secrets
from dataclasses import dataclass, field

from tokenmill.backends.step import Sampling
from tokenmill.errors import InvalidRequestError, TooLongError
from tokenmill.frontend.boundaries import message_boundaries
from tokenmill.frontend.guidance import Guidance
from tokenmill.frontend.served_model import ServedModel
from tokenmill.ipc.messages import EngineRequest
from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.params import Conversation, Prompt, RawPrompt, SamplingParams, ShownTile
from tokenmill.scheduler.delta import Tile
from tokenmill.sizing.memory import grammar_bytes, request_bytes
from tokenmill.text.answer_format import with_answer_format
from tokenmill.text.prompts import check_token_ids
from tokenmill.text.reply import ReplyShape

# Below this, dividing by the temperature could overflow, and sampling is greedy anyway.
_MIN_TEMPERATURE = 1e-5
_DEFAULT_MAX_TOKENS = 2048
# An agent sets no limit, and reasoning or a file that is cut short is of no use to it.
_DEFAULT_AGENT_MAX_TOKENS = 16384


@dataclass(frozen=True)
class ProcessedRequest:
    """One prompt: what the engine gets, and what the detokenizer needs to read the reply."""

    params: SamplingParams
    engine_request: EngineRequest
    continues_prompt: bool
    """Whether the reply goes on with the prompt's own text, rather than starting a turn."""
    echo_text: str | None
    reply_shape: ReplyShape
    marker_token_ids: frozenset[int]
    """Special tokens that count as text in this reply."""
    parallel_tool_calls: bool
    ignored_fields: list[str]
    is_limited_by_context: bool = False
    """Whether the context ends before the request's own limit on its reply."""
    is_truncated: bool = False
    nonce: str = field(default_factory=lambda: secrets.token_hex(16))
    """From which its tool calls' ids are derived."""

    @property
    def max_logprobs(self) -> int:
        """The most log probabilities that the reply can hold."""
        request = self.engine_request
        per_choice = 0
        if self.params.logprobs is not None:
            per_choice += request.max_tokens * (self.params.logprobs + 1)
        for num_alternatives in _prompt_alternatives(self.params):
            per_choice += len(request.prompt_token_ids) * (num_alternatives + 1)
        return self.params.n * per_choice

    @property
    def max_bytes(self) -> int:
        """The most memory that it can hold while it is open."""
        request = self.engine_request
        n = self.params.n
        # Choices share their prompt's numbers, and each has only a list of pointers to them.
        num_prompt_copies = n if self.params.echo or self.params.return_token_ids else 1 + n // 8
        num_tokens = num_prompt_copies * len(request.prompt_token_ids) + n * request.max_tokens
        num_bytes = request_bytes(num_tokens + len(request.sampling.logit_bias), self.max_logprobs)
        # Both processes hold an image's embeddings.
        num_bytes += 2 * sum(len(tile.rows) for tile in request.tiles)
        if request.rules and request.rules.grammar:
            num_bytes += grammar_bytes(len(request.rules.grammar.source), n)
        return num_bytes


def process_request(
    model: ServedModel,
    prompt: Prompt,
    params: SamplingParams,
    owner: str | None = None,
    tenant: str = "",
    may_wait: bool = True,
) -> ProcessedRequest:
    """Unless it `may_wait`, a grammar that has yet to be built raises `NotBuilt`."""
    check_token_ids(params.logit_bias, model.vocab_size, "logit_bias")
    check_token_ids(params.stop_token_ids, model.vocab_size, "stop_token_ids")
    scope = cache_scope(owner, params.cache_salt)
    token_ids, tiles = model.encoder.encode_showing(with_answer_format(prompt, params), scope)
    if not token_ids:
        raise InvalidRequestError("is empty", "prompt")
    num_kept = _num_tokens_to_keep(model, params) or len(token_ids)
    is_truncated = num_kept < len(token_ids)
    if is_truncated:
        if tiles or (isinstance(prompt, RawPrompt) and prompt.suffix):
            raise InvalidRequestError("cannot cut a prompt that has images or a suffix", "truncate_prompt_tokens")
        token_ids = token_ids[-num_kept:] if params.truncation_side == "left" else token_ids[:num_kept]
    model.model_spec.check_prompt_length(len(token_ids))
    stop_token_ids = _stop_token_ids(model, prompt, params)

    params = _with_operator_defaults(model, params)
    guidance = Guidance(model, prompt, params, token_ids)
    shape = guidance.shape
    is_agent = bool(guidance.tool_use.tools or shape.thought)
    room = model.max_model_len - len(token_ids)
    ceiling = _max_tokens(model, params, len(token_ids), is_agent)
    # This may raise `NotBuilt`, and the second try must not find a seed used up.
    rules = guidance.rules(scope, may_wait)
    seed = model.seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
    engine_request = EngineRequest(
        first_request_id=0,
        prompt_token_ids=token_ids,
        sampling=_sampling(model, params, guidance),
        seeds=[_choice_seed(seed, choice) for choice in range(params.n)],
        max_tokens=min(ceiling, room),
        min_tokens=params.min_tokens,
        stop_token_ids=stop_token_ids,
        priority=params.priority,
        cache_salt=params.cache_salt,
        owner=owner,
        caller=(tenant, params.user or ""),
        eviction_priority=_eviction_priority(prompt, params),
        rules=rules,
        tiles=_place_images(model, token_ids, tiles),
    )
    if model.plan.limits.cache.break_even_tokens and isinstance(prompt, Conversation):
        engine_request.message_boundaries = message_boundaries(token_ids, model.defaults.end_tokens)
        engine_request.ends_with_query = prompt.messages[-1]["role"] == "user"

    echo_text = None
    if params.echo and isinstance(prompt, RawPrompt) and isinstance(prompt.content, str) and not is_truncated:
        echo_text = prompt.content
    is_parsed = shape.thought or shape.format or shape.constrained
    return ProcessedRequest(
        params=params,
        engine_request=engine_request,
        continues_prompt=guidance.continues_prompt,
        echo_text=echo_text,
        reply_shape=shape,
        marker_token_ids=model.template.markers if is_parsed else frozenset(),
        parallel_tool_calls=guidance.tool_use.parallel,
        ignored_fields=guidance.ignored_fields,
        is_limited_by_context=ceiling > room,
        is_truncated=is_truncated,
    )


def cache_scope(owner: str | None, cache_salt: str | None) -> bytes:
    """Tokenized text, grammars and image embeddings are shared only where KV is."""
    return hashlib.sha256(ascii((owner, cache_salt)).encode()).digest()


def _with_operator_defaults(model: ServedModel, params: SamplingParams) -> SamplingParams:
    defaults = model.defaults
    changes: dict[str, float] = {
        name: penalty for name, penalty in defaults.penalties.items() if name not in params.model_fields_set
    }
    limit = defaults.max_tokens_limit
    if limit is not None:
        wanted = params.max_tokens
        if wanted is None:
            wanted = max(params.min_tokens, model.settings.default_max_tokens or limit)
        changes["max_tokens"] = min(wanted, limit)
    return params.model_copy(update=changes) if changes else params


def _place_images(model: ServedModel, token_ids: list[int], shown: list[tuple[int, ShownTile]]) -> list[Tile]:
    """The tiles get their embeddings later. This also writes any padding over their tokens."""
    vision = model.vision_support.vision
    if vision is None:
        return []
    padding_id = vision.processor.padding_id
    tiles = []
    for start, tile in shown:
        if padding_id is not None:
            token_ids[start : start + tile.num_tokens] = [padding_id] * tile.num_tokens
        tiles.append(
            Tile(
                start=start,
                digest=tile.digest,
                count=tile.num_tokens,
                grid_width=tile.grid_width,
                is_bidirectional=vision.is_bidirectional,
            )
        )
    return tiles


def _stop_token_ids(model: ServedModel, prompt: Prompt, params: SamplingParams) -> frozenset[int]:
    end_tokens = model.defaults.end_tokens
    if isinstance(prompt, RawPrompt) and prompt.suffix:
        if params.echo:
            raise InvalidRequestError("cannot be combined with suffix", "echo")
        end_tokens |= model.encoder.infill.end_tokens
    if params.ignore_eos:
        return frozenset(params.stop_token_ids)
    return frozenset(params.stop_token_ids) | end_tokens


def _eviction_priority(prompt: Prompt, params: SamplingParams) -> EvictionPriority:
    if params.is_batch:
        return EvictionPriority.BATCH
    if not isinstance(prompt, Conversation):
        return EvictionPriority.ONE_OFF
    # A conversation that has come back once, as an agent's does after each tool, probably will again.
    if any(message["role"] == "assistant" for message in prompt.messages[:-1]):
        return EvictionPriority.CONTINUING
    return EvictionPriority.OPENING


def _choice_seed(seed: int, choice: int) -> int:
    # Hashed, so that choice 1 of one seed is not choice 0 of the next.
    return int.from_bytes(hashlib.blake2b(f"{seed},{choice}".encode(), digest_size=8).digest(), "little")


def _sampling(model: ServedModel, params: SamplingParams, guidance: Guidance) -> Sampling:
    values = dict(model.defaults.sampling)
    for name in values:
        if getattr(params, name) is not None:
            values[name] = getattr(params, name)
    if values["temperature"] < _MIN_TEMPERATURE:
        values["temperature"] = 0.0
    if not 0 < values["top_k"] < model.vocab_size:
        values["top_k"] = 0

    logit_bias = dict.fromkeys(model.defaults.suppressed_tokens, -100.0) | params.logit_bias
    forbids_calls = guidance.tool_use.tools and not guidance.tool_use.allowed
    if forbids_calls and model.template.call_token is not None:
        logit_bias = logit_bias | {model.template.call_token: -100.0}
    return Sampling(
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=tuple(logit_bias.items()),
        logprobs=params.logprobs,
        prompt_logprobs=max(_prompt_alternatives(params), default=None),
        **values,
    )


def _prompt_alternatives(params: SamplingParams) -> list[int]:
    """For each part of the reply that scores the prompt, the number of alternatives that it lists for a token."""
    wanted = [params.prompt_logprobs, params.logprobs if params.echo else None]
    return [count for count in wanted if count is not None]


def _num_tokens_to_keep(model: ServedModel, params: SamplingParams) -> int | None:
    if params.truncate_prompt_tokens != -1:
        return params.truncate_prompt_tokens
    context = model.max_model_len
    if params.max_tokens is not None and params.max_tokens < context:
        return context - params.max_tokens
    return context - min(_DEFAULT_MAX_TOKENS, context // 2)


def _max_tokens(model: ServedModel, params: SamplingParams, num_prompt_tokens: int, is_agent: bool) -> int:
    """The request's own limit, which may lie beyond the context's end."""
    room = model.max_model_len - num_prompt_tokens
    # A request that only scores its prompt may fill the whole context.
    if room < 0 or (room == 0 and params.max_tokens != 0):
        raise TooLongError(num_prompt_tokens, model.max_model_len)

    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise InvalidRequestError(f"is {params.min_tokens}, above the limit of {params.max_tokens}", "min_tokens")
    if params.min_tokens > room:
        raise TooLongError(num_prompt_tokens, model.max_model_len, params.min_tokens, "min_tokens")
    if params.max_tokens is not None:
        return params.max_tokens

    fallback = _DEFAULT_AGENT_MAX_TOKENS if is_agent else _DEFAULT_MAX_TOKENS
    default = model.settings.default_max_tokens or model.defaults.max_tokens or fallback
    return max(params.min_tokens, default)
