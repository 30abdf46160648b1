"""What a driver and its ranks say to each other."""

from typing import Literal

import msgspec
import xxhash

from tokenmill.backends.step import SampledToken, Step
from tokenmill.checkpoint import Checkpoint
from tokenmill.ipc.channel import Failed, Loading
from tokenmill.ipc.link import Address
from tokenmill.ipc.messages import DeviceUse, RankUse
from tokenmill.scheduler.delta import GrammarMasks, NewRequest, ScheduledChunk, StepDelta
from tokenmill.telemetry.kernel_check import KernelCheck
from tokenmill.version import __version__
from tokenmill.worker.config import EngineConfig
from tokenmill.worker.speculation.drafter import Guess

Purpose = Literal["steps", "blocks", "stage", "store"]
"""The first message on each link to a rank."""


class Machine(msgspec.Struct, array_like=True, tag=True):
    version: str
    free_bytes: int
    threads: int


class Assignment(msgspec.Struct):
    config: EngineConfig
    """With this rank's own threads and weights."""
    addresses: list[Address]
    stamp: str
    drafter_stamp: str = ""
    """For a drafter that has files of its own."""


class DrafterInfo(msgspec.Struct):
    """What the driver needs to know of the last stage's drafter."""

    name: str
    tokens_per_pass: int
    lookahead_tokens: int


class Loaded(msgspec.Struct, array_like=True, tag=True):
    weight_bytes: int
    blocks: int
    block_bytes: int
    device: DeviceUse | None
    kernel_check: KernelCheck | None = None
    notices: list[str] = []
    drafter: DrafterInfo | None = None


class Run(msgspec.Struct, array_like=True, tag=True):
    """A step. If it needs masks, the last stage gets them next."""

    released_ids: list[int]
    new_requests: list[NewRequest]
    chunks: list[ScheduledChunk]
    needs_masks: bool

    @property
    def delta(self) -> StepDelta:
        return StepDelta(released_ids=self.released_ids, new_requests=self.new_requests, chunks=self.chunks)


class Masks(msgspec.Struct, array_like=True, tag=True):
    masks: GrammarMasks


class Probe(msgspec.Struct, array_like=True, tag=True):
    """A step that belongs to no request, and so needs no slots."""

    step: Step


class Draft(msgspec.Struct, array_like=True, tag=True):
    """Asks the last stage for each chunk's next draft. These chunks are still to be sent in a `Run`."""

    chunks: list[ScheduledChunk]
    masks: list[bytes | None]


class Drafted(msgspec.Struct, array_like=True, tag=True):
    guesses: list[Guess | None]


class Done(msgspec.Struct, array_like=True, tag=True):
    sampled: list[SampledToken]
    use: RankUse
    device: DeviceUse | None = None


class Alive(msgspec.Struct, array_like=True, tag=True):
    pass


class Copy(msgspec.Struct, array_like=True):
    """A rank's part of a block follows this if it `writes`, and else follows the answer."""

    block: int
    writes: bool
    after: int
    """The steps that must have run first."""


StepMessage = Run | Masks | Probe | Draft
Notice = Machine | Loading | Loaded | Done | Drafted | Alive | Failed


def own_version() -> str:
    return __version__


def stamp_of(checkpoint: Checkpoint) -> str:
    """Tells another model at the same path on another machine, by its config and the end of each file."""
    digest = xxhash.xxh3_64(repr(checkpoint.config.values).encode(errors="replace"))
    for path in checkpoint.weight_files():
        with path.open("rb") as file:
            digest.update(b"%d" % file.seek(max(0, path.stat().st_size - (1 << 20))) + file.read())
    return digest.hexdigest()
