"""The plain data that passes between a server and its pipeline."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import msgspec

from tokenmill.settings.tasks import Task
from tokenmill.worker.model_config import ModelConfig


class PipelineConfig(msgspec.Struct, frozen=True, tag=True):
    task: Task
    """`generate` stands for a language model's vision encoder."""
    model: ModelConfig
    threads: int
    batch_items: int = 1
    batch_cost: int = 1 << 30
    batch_wait: float = 0
    context: int = 0
    instruction_set: str = ""
    device: str = "auto"
    dtype: str = "auto"
    mmproj: str = ""
    """The path of a GGUF model's vision tower."""
    embedding_scale: float = 1
    """The language model multiplies all embeddings by this, so images' are divided by it first."""


class _PipelineItem(msgspec.Struct, array_like=True, tag=True):
    @property
    def cost(self) -> int:
        return 1

    @property
    def group(self) -> Hashable:
        """A batch has items of one group."""
        return type(self)


class TextInput(_PipelineItem):
    """Gives its vector, as 32-bit floats."""

    tokens: list[int]
    second: int

    @property
    def cost(self) -> int:
        return len(self.tokens)


class ImageTile(_PipelineItem):
    """RGB bytes, row by row. Gives its embeddings, as 32-bit floats."""

    pixels: bytes
    width: int
    height: int


class AudioClip(_PipelineItem):
    """Up to 30 s of 16-bit samples. Gives `Transcription`."""

    samples: bytes
    language: str | None
    prompt: str
    temperature: float
    wants_scores: bool = False

    @property
    def group(self) -> Hashable:
        return self.prompt, self.temperature, self.language is None


class Phonemize(_PipelineItem):
    """Gives each sentence's phonemes."""

    text: str

    @property
    def cost(self) -> int:
        return 0


class Synthesize(_PipelineItem):
    """Gives 16-bit samples."""

    phonemes: list[int]
    speaker: int | None


class DiffusionInput(_PipelineItem):
    """None is the pipeline's own default. Gives `DiffusionOutput`."""

    prompt: str
    seed: int
    negative_prompt: str | None = None
    width: int | None = None
    height: int | None = None
    num_frames: int | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None


Item = TextInput | ImageTile | AudioClip | Phonemize | Synthesize | DiffusionInput


class ClipScores(msgspec.Struct):
    avg_logprob: float
    no_speech_prob: float
    segment_tokens: list[list[int]]


class Transcription(msgspec.Struct):
    language: str
    segments: list[tuple[float, float, str]]
    scores: ClipScores | None = None


class DiffusionOutput(msgspec.Struct):
    width: int
    height: int
    frames: list[bytes]
    """RGB."""


class PipelineBatch(msgspec.Struct, tag=True):
    items: list[Item]


class Cancel(msgspec.Struct, tag=True):
    """Nobody waits for the batch any longer."""


class PipelineReady(msgspec.Struct, array_like=True, tag=True):
    device: str
    options: list[str] = []
    """The fields of `DiffusionInput` that the pipeline takes."""
    identity: bytes = b""
    """A digest of a vision tower's weights."""


class BatchProgress(msgspec.Struct, array_like=True, tag=True):
    share: float


class BatchResult(msgspec.Struct, array_like=True, tag=True):
    seconds: float
    results: list[Any]
    refusal: str = ""
    """Why the items can never be served."""
    fault: str = ""


Tick = Callable[[float], None]
"""Reports the share that is done. Raises if the batch has been cancelled."""


class Pipeline(Protocol):
    ready: PipelineReady

    def run(self, items: list[Any], tick: Tick) -> list[Any]:
        """A result for each item. `InvalidRequestError` refuses them all."""
