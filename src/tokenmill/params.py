"""What a caller asks for: prompts and how to sample from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from tokenmill.errors import InvalidRequestError, first_fault

MAX_CHOICES = 64
MAX_LOGPROBS = 20

TokenId = Annotated[int, Field(ge=0, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]


class SamplingParams(BaseModel):
    """How to generate. A field left as None takes the model's own default."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(default=None, ge=0)
    min_tokens: int = Field(default=0, ge=0)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(default={}, max_length=4096)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Sequence[StopString] = Field(default=(), max_length=64)
    stop_token_ids: Sequence[TokenId] = Field(default=(), max_length=1024)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    priority: int = Field(default=0, ge=-1000, le=1000)
    service_tier: Literal["auto", "default", "priority", "scale", "flex", "batch"] = "auto"
    user: str | None = Field(default=None, max_length=1024)
    timeout: float | None = Field(default=None, gt=0)
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            path, reason = first_fault(error)
            raise InvalidRequestError(reason, path) from None

    @property
    def is_batch(self) -> bool:
        return self.service_tier in ("flex", "batch")

    @field_validator("stop", mode="before")
    @classmethod
    def _allow_one_stop_string(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _allow_json_keys(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {int(k) if isinstance(k, str) and k.isdecimal() else k: bias for k, bias in value.items()}


@dataclass(frozen=True)
class RawPrompt:
    """Text or token ids, used as they are: special tokens in them are the caller's own."""

    content: str | Sequence[int]
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Conversation:
    """Messages for the model's chat template."""

    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


Prompt = RawPrompt | Conversation
