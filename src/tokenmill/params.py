"""What a caller asks for: prompts and how to sample from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from tokenmill.errors import InvalidRequestError, first_fault

MAX_CHOICES = 64
MAX_LOGPROBS = 20

TokenId = Annotated[int, Field(ge=0, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

_CONSTRAINTS = {
    "json": "a JSON Schema",
    "json_object": "true",
    "regex": "text",
    "choice": "a list of at least one text",
    "grammar": "text",
}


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
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    return_token_ids: bool = False
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    structured_outputs: dict[str, Any] | None = None
    thinking_token_budget: int | None = Field(default=None, ge=0, lt=2**31)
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
        if isinstance(value, str):
            return (value,)
        return value

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keep_some_prompt(cls, value: int | None) -> int | None:
        if value == 0:
            raise ValueError("should be -1, or at least 1")
        return value

    @field_validator("structured_outputs")
    @classmethod
    def _check_constraint(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        given = [(kind, what) for kind, what in (value or {}).items() if what is not None and what is not False]
        match given:
            case []:
                return None
            case [("json", dict() | str()) | ("json_object", True) | ("regex" | "grammar", str())]:
                return dict(given)
            case [("choice", [_, *_] as texts)] if all(isinstance(text, str) for text in texts):
                return dict(given)
            case [(kind, _)] if kind in _CONSTRAINTS:
                raise ValueError(f"{kind} should be {_CONSTRAINTS[kind]}")
        raise ValueError(f"should hold one of {', '.join(_CONSTRAINTS)}, not {' and '.join(dict(given)):.200}")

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
    suffix: str = ""
    """If set, the reply fills the gap between `content` and this, and both are plain text."""


@dataclass(frozen=True)
class Tool:
    name: str
    definition: Mapping[str, Any]
    """In the form of OpenAI's chat API, which is what templates expect."""
    schema: dict[str, Any]
    schema_field: str
    """Where the request has the schema."""
    strict: bool = False
    listed: bool = True
    """Whether the prompt's list of tools has it. If not, a message may introduce it."""


@dataclass(frozen=True)
class ToolUse:
    tools: Sequence[Tool] = ()
    allowed: Mapping[str, Tool] = field(default_factory=dict)
    """Those that this reply may call."""
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True, kw_only=True)
class ShownTile:
    """A run of one token, whose embeddings the vision tower replaces."""

    digest: bytes
    """Of its size and pixels."""
    token_id: int
    num_tokens: int
    grid_width: int


@dataclass(frozen=True)
class Shown:
    """An image or a video, as a prompt has it."""

    text: str
    """With a run of the model's image token for each tile."""
    tiles: Sequence[ShownTile]


@dataclass(frozen=True)
class Conversation:
    """Messages for the model's chat template."""

    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tool_use: ToolUse = field(default_factory=ToolUse)
    reasoning_effort: Effort | None = None
    merge_turns: bool = False
    """Whether messages are fragments of turns, as in the Anthropic and Responses APIs, rather than whole turns."""
    now: datetime | None = None
    """The time that the template sees. None is the present."""
    pictures: Sequence[Shown] = ()
    """One for each image or video in the messages."""
    answer_format: str = ""
    """Tells the model what form its answer is held to."""


Prompt = RawPrompt | Conversation
