"""How a model is laid over hardware, and what one of its engines can then do."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tokenmill.lab.plan.hardware import CPU
from tokenmill.lab.plan.speculation import Drafts
from tokenmill.sizing.cost import Work


class Layout(msgspec.Struct, frozen=True):
    """A replica is one engine, or under a `split`, that many prefill and decode engines."""

    gpu: str
    quantization: str
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    expert_parallel: bool = False
    replicas: int = 1
    split: tuple[int, int] | None = None

    @property
    def engine_devices(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def devices(self) -> int:
        return self.replicas * sum(self.split or (1,)) * self.engine_devices

    @property
    def decode_engines(self) -> int:
        """In one replica."""
        if not self.split:
            return 1
        return self.split[1]

    def __str__(self) -> str:
        parts = ["this machine" if self.gpu == CPU else f"{self.devices:,} x {self.gpu}", self.quantization]
        if self.tensor_parallel_size > 1:
            parts.append(f"TP {self.tensor_parallel_size}")
        if self.pipeline_parallel_size > 1:
            parts.append(f"PP {self.pipeline_parallel_size}")
        if self.expert_parallel:
            parts.append("EP")
        if self.split:
            parts.append("{:,} prefill + {:,} decode".format(*(self.replicas * count for count in self.split)))
        elif self.replicas > 1:
            parts.append(f"{self.replicas:,} replicas")
        return ", ".join(parts)


class MemoryBreakdown(msgspec.Struct, frozen=True):
    """One device's, in bytes. `kv` is below zero by as much as the rest exceeds what may be used."""

    total: int
    weights: int
    overhead: int
    kv: int


@dataclass(frozen=True)
class EngineModel:
    memory: MemoryBreakdown
    weights_bytes: int
    """The whole model's."""
    kv_bytes_per_token: int
    conversation_bytes: Callable[[int], int]
    """On one device, for so many tokens."""
    step_seconds: Callable[[Work], float]
    step_bytes: Callable[[int], float]
    """The weights that a step of so many tokens reads."""
    handover_seconds: Callable[[int], float]
    """For the KV of so many tokens to reach another engine."""
    context: int
    max_seqs: int
    max_step_tokens: int
    num_microbatches: int = 1
    """A pipeline has this many microbatches in flight. Each has its part of the sequences and of the KV."""
    request_seconds: float = 0
    """From a request's arrival until it can be scheduled."""
    drafts: Drafts | None = None

    def decode_seconds(self, work: Work) -> float:
        """For each token of each sequence, in steps that have only decodes, and so may have drafts."""
        if self.drafts and work.tokens:
            return self.drafts.seconds_per_token(self.step_seconds, work)
        return self.step_seconds(work)

    def conversations(self, tokens: int) -> int:
        return max(0, self.memory.kv // self.conversation_bytes(tokens))
