"""The lines of a run's record. A change that an older record could not satisfy needs a new `VERSION`."""

from typing import Annotated, Any, Literal

import msgspec

from tokenmill.lab.client.reply import Outcome

VERSION = 1
Scalar = str | int | float | bool
_MOST = 2**63 - 1
Count = Annotated[int, msgspec.Meta(ge=0, le=_MOST)]


class ServerInfo(msgspec.Struct, kw_only=True):
    """What an endpoint tells of itself. None is unknown."""

    url: str
    api: str
    model: str | None = None
    weights: str | None = None
    revision: str | None = None
    engine: str | None = None
    version: str | None = None
    context: int | None = None
    task: str | None = None
    settings: dict[str, Scalar] = {}
    hardware: dict[str, Scalar] = {}
    simulated: bool = False
    random_weights: bool = False

    def __post_init__(self) -> None:
        # Older records and servers have only the setting.
        self.simulated |= self.settings.get("simulate") is True


class _RecordRow(msgspec.Struct, tag_field="row", kw_only=True, omit_defaults=True):
    pass


class HeaderRow(_RecordRow, tag="header"):
    version: int
    kind: Literal["bench", "sweep", "eval"]
    started: str
    tokenmill: str
    workload: dict[str, Any]
    server: ServerInfo
    client: dict[str, Scalar]
    labels: dict[str, str] = {}
    # The format and a digest of the requests, for a trace, and a digest of the cases, for a suite.
    trace: str | None = None
    suite: str | None = None
    # Ties a summary to its record, wherever either is moved.
    id: str = ""


class StageRow(_RecordRow, tag="stage"):
    """Begins a stretch at one load. The rows up to the next `StageRow` belong to it."""

    role: Literal["warmup", "probe", "measure"]
    load: dict[str, Any]
    repeat: int = 0

    def __post_init__(self) -> None:
        for name in ("rate", "concurrency", "requests"):
            value = self.load.get(name) or 0
            if not isinstance(value, int | float) or not 0 <= value <= _MOST:
                raise ValueError(f"its {name} is not a number that a load could have")


class RequestRow(_RecordRow, tag="request"):
    """`start_s` is when it was due, from the stage's start. Latencies count from then."""

    start_s: float
    outcome: Outcome
    conversation: int
    turn: int
    asked_input: Count
    asked_output: Count
    input_tokens: Count
    output_tokens: Count
    e2e_ms: float
    wait_ms: float
    connect_ms: float
    ttft_ms: float | None = None
    first_visible_ms: float | None = None
    tpot_ms: float | None = None
    gaps_ms: list[float] = []
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    # The server gave no usage, so the token counts are ours.
    estimated: bool = False
    slow_reader: bool = False
    tenant: str | None = None
    status: int | None = None
    finish_reason: str | None = None
    request_id: str | None = None
    error: str | None = None
    # For a model that is not a language model: its texts, files or images, and the server's own times.
    inputs: Count = 0
    audio_s: float | None = None
    stages_ms: dict[str, float] = {}

    @property
    def failed(self) -> bool:
        return self.outcome not in ("ok", "cancelled", "interrupted")

    @property
    def end_s(self) -> float:
        return self.start_s + self.e2e_ms / 1000


class ConversationRow(_RecordRow, tag="talk"):
    """A conversation that was sent to its end. The tokens are those of its requests that succeeded."""

    conversation: int
    requests: Count = 0
    failed: Count = 0
    seconds: float = 0
    waited_seconds: float = 0
    input_tokens: Count = 0
    cached_tokens: Count = 0
    output_tokens: Count = 0


class MetricsRow(_RecordRow, tag="metrics"):
    """The server's samples that changed since the stage's last such row."""

    at_s: float
    samples: dict[str, float]


class ClientStrain(msgspec.Struct, kw_only=True):
    """How hard the load generator itself was pressed."""

    cpu_share: float = 0
    stalled_share: float = 0
    longest_stall_ms: float = 0
    limited: bool = False


class StageEndRow(_RecordRow, tag="stageend"):
    peak_in_flight: Count
    strain: ClientStrain
    # Sending stopped once the targets could no longer be met.
    abandoned: bool = False
    interrupted: bool = False


class AnswerRow(_RecordRow, tag="answer"):
    case: str
    group: str
    repeat: int
    result: Literal["right", "wrong", "not_measured"]
    reason: str | None = None
    reply: str = ""
    under_load: bool = False


class AgreementRow(_RecordRow, tag="agreement"):
    """`reference` is the other endpoint."""

    reference: ServerInfo
    method: Literal["text", "replies"]
    tokens: Count
    same_top_token: float
    same_top_token_low: float
    same_top_token_high: float
    perplexity: float
    reference_perplexity: float


class NoteRow(_RecordRow, tag="note"):
    text: str


class SimulatedRow(_RecordRow, tag="simulated"):
    """A reply came from a simulation, though the header's server had not said so."""


class RandomWeightsRow(_RecordRow, tag="random_weights"):
    """A reply came from random weights, though the header's server had not said so."""


class EndRow(_RecordRow, tag="end"):
    interrupted: bool


Row = (
    HeaderRow
    | StageRow
    | RequestRow
    | ConversationRow
    | MetricsRow
    | StageEndRow
    | AnswerRow
    | AgreementRow
    | NoteRow
    | SimulatedRow
    | RandomWeightsRow
    | EndRow
)
