"""Checks a request against the model, and fills in its defaults."""

import hashlib
import secrets
from dataclasses import dataclass

from tokenmill.backends.step import Sampling
from tokenmill.engine.messages import Job
from tokenmill.engine.setup import Setup
from tokenmill.errors import InvalidRequestError, too_long
from tokenmill.params import Conversation, Prompt, SamplingParams
from tokenmill.scheduler.blocks import Outlook
from tokenmill.sizing.memory import request_bytes
from tokenmill.text.prompts import check_token_ids

# Below this, dividing by the temperature could overflow, and the draw is the likeliest token anyway.
_COLDEST = 1e-5


@dataclass(frozen=True)
class Order:
    """A prompt that is ready to run."""

    params: SamplingParams
    job: Job
    continues: bool
    """Whether the reply goes on with the prompt's own text, rather than starting a turn."""
    echo_text: str | None

    @property
    def logprobs(self) -> int:
        """The most log probabilities that the reply can hold."""
        if self.params.logprobs is None:
            return 0
        positions = self.job.max_tokens + (len(self.job.tokens) if self.params.echo else 0)
        return self.params.n * positions * (self.params.logprobs + 1)

    @property
    def bytes(self) -> int:
        """The most memory that the order can hold while it is open. Choices share their prompt's numbers."""
        job, n = self.job, self.params.n
        prompt = len(job.tokens) * (n if self.params.echo else 1 + n // 8)
        return request_bytes(prompt + len(job.sampling.logit_bias) + n * job.max_tokens, self.logprobs)


def make_order(
    setup: Setup, prompt: Prompt, params: SamplingParams, owner: str | None = None, tenant: str = ""
) -> Order:
    check_token_ids(params.logit_bias, setup.vocabulary, "logit_bias")
    check_token_ids(params.stop_token_ids, setup.vocabulary, "stop_token_ids")
    tokens = setup.encoder.encode(prompt)
    if not tokens:
        raise InvalidRequestError("is empty", "prompt")
    seed = secrets.randbits(64) if params.seed in (None, -1) else params.seed
    job = Job(
        first_sequence=0,
        tokens=tokens,
        sampling=_sampling(setup, params),
        seeds=[_choice_seed(seed, choice) for choice in range(params.n)],
        max_tokens=_max_tokens(setup, len(tokens), params),
        min_tokens=params.min_tokens,
        stop_tokens=frozenset(params.stop_token_ids).union(() if params.ignore_eos else setup.defaults.end_tokens),
        priority=params.priority,
        cache_salt=params.cache_salt,
        owner=owner,
        caller=(tenant, params.user or ""),
        outlook=_outlook(prompt, params),
    )
    if isinstance(prompt, Conversation):
        return Order(params, job, prompt.continue_final_message, None)
    return Order(params, job, True, prompt.content if params.echo and isinstance(prompt.content, str) else None)


def _outlook(prompt: Prompt, params: SamplingParams) -> Outlook:
    if params.is_batch:
        return Outlook.BATCH
    if not isinstance(prompt, Conversation):
        return Outlook.ONE_OFF
    # A conversation that has come back once, as an agent's does after each tool, probably will again.
    answered = any(message["role"] == "assistant" for message in prompt.messages[:-1])
    return Outlook.CONTINUING if answered else Outlook.OPENING


def _choice_seed(seed: int, choice: int) -> int:
    # Hashed, so that choice 1 of one seed is not choice 0 of the next.
    return int.from_bytes(hashlib.blake2b(f"{seed},{choice}".encode(), digest_size=8).digest(), "little")


def _sampling(setup: Setup, params: SamplingParams) -> Sampling:
    values = {
        name: default if getattr(params, name) is None else getattr(params, name)
        for name, default in setup.defaults.sampling.items()
    }
    if values["temperature"] < _COLDEST:
        values["temperature"] = 0.0
    if not 0 < values["top_k"] < setup.vocabulary:
        values["top_k"] = 0
    return Sampling(
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=tuple(params.logit_bias.items()),
        logprobs=params.logprobs,
        prompt_logprobs=params.logprobs if params.echo else None,
        **values,
    )


def _max_tokens(setup: Setup, prompt_tokens: int, params: SamplingParams) -> int:
    room = setup.context - prompt_tokens
    if room < (0 if params.max_tokens == 0 else 1):
        raise too_long(str(prompt_tokens), setup.context)
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise InvalidRequestError(f"is {params.min_tokens}, above the limit of {params.max_tokens}", "min_tokens")
    field, wanted = (
        ("min_tokens", params.min_tokens) if params.max_tokens is None else ("max_tokens", params.max_tokens)
    )
    if wanted > room:
        raise InvalidRequestError(
            f"this model's maximum context length is {setup.context} tokens, but the prompt has {prompt_tokens} "
            f"and {wanted} more were asked for. Ask for at most {room}, or shorten the prompt.",
            field,
            "context_length_exceeded",
        )
    return min(room, max(wanted, setup.default_max_tokens)) if params.max_tokens is None else wanted
