"""The one interface between the step loop and whatever computes a step."""

from abc import ABC, abstractmethod
from pathlib import Path

import msgspec

from tokenmill.backends.ops import BlockMemory
from tokenmill.backends.step import SampledToken
from tokenmill.ipc.messages import DeviceUse, RankUse
from tokenmill.kv.disk import DiskTier
from tokenmill.kv.offload import OffloadTier
from tokenmill.scheduler.delta import GrammarMasks, StepDelta
from tokenmill.scheduler.speculation import SpeculationBudget
from tokenmill.sizing.cost_fit import Sample
from tokenmill.sizing.limits import Limits
from tokenmill.telemetry.kernel_check import KernelCheck
from tokenmill.worker.config import EngineConfig
from tokenmill.worker.identity import identity
from tokenmill.worker.slots import Slots
from tokenmill.worker.speculation.chooser import Chooser
from tokenmill.worker.speculation.drafter import Drafter
from tokenmill.worker.speculation.ngram import NgramDrafter
from tokenmill.worker.speculation.suffix import SuffixDrafter


class RunnerOutput(msgspec.Struct):
    sampled: list[SampledToken]
    """One for each row of logits, in the order of the step's chunks."""
    seconds: float
    """What the step took on its devices."""
    device: DeviceUse | None = None
    ranks: list[RankUse] = []


class Runner(ABC):
    """A step is `update_slots`, perhaps `propose_drafts`, `forward`, `sample`, and later `collect`.

    A step is sampled before the next one's slots are updated, and steps are collected in order. `propose_drafts`,
    `forward` and `sample` may raise `StepTooLarge`, and that step is then not collected.
    """

    fills_pending_tokens = False
    """Whether a step's input may be a token that the step before is still sampling. Async scheduling needs that."""

    def __init__(self, config: EngineConfig, limits: Limits, probes: list[Sample]) -> None:
        self.limits = limits
        """The config's, with the number of blocks that were really allocated."""
        self.probes = probes
        """Timed steps, from which the cost model starts."""
        self.identity = ""
        """What the fingerprint leaves unsaid about this runner's KV. Only blocks that outlive the runner need it."""
        self.offload_tier: OffloadTier | None = None
        self.kernel_check: KernelCheck | None = None
        self.notices: list[str] = []
        """Start-up lines about what only loading could tell."""
        self.rank_weight_bytes: list[int] = []
        self.slots = Slots()
        self.chooser: Chooser | None = None
        """None without speculation."""
        self._disk: DiskTier | None = None
        if config.ngram:
            self.add_drafter(NgramDrafter())
        if config.suffix:
            self.add_drafter(SuffixDrafter(config.suffix_cache_bytes))

    def add_drafter(self, drafter: Drafter) -> None:
        """Before the first step, and the cheapest first."""
        self.chooser = self.chooser or Chooser()
        self.chooser.add(drafter)

    def update_slots(self, delta: StepDelta) -> None:
        """Also for a step with no chunks, which is not run."""
        if self.chooser:
            for request_id in delta.released_ids:
                slot = self.slots[request_id]
                slot.add_known_tokens(delta.last_token_ids.get(request_id, []))
                self.chooser.release(slot)
        self.slots.apply(delta)

    def propose_drafts(self, budget: SpeculationBudget) -> None:
        """The drafts that `budget` takes go into the step's chunks."""
        assert self.chooser is not None
        self.chooser.propose(self.slots, budget)

    @abstractmethod
    def forward(self, delta: StepDelta) -> None:
        """Starts the model, and does not wait for it."""

    @abstractmethod
    def sample(self, masks: GrammarMasks) -> None:
        """Queues sampling behind the last `forward`. A step whose inputs were pending is sampled only once the step
        before it has been collected, since grammars and penalties need those tokens.
        """

    @abstractmethod
    def collect(self) -> RunnerOutput:
        """Waits for the oldest step in flight."""

    @abstractmethod
    def memory(self) -> BlockMemory:
        """For another thread. Its copies come after the steps started so far, and wait for no later one."""

    def device_use(self) -> DeviceUse | None:
        """Before the first step."""
        return None

    def watch(self) -> None:  # noqa: B027
        """Raises `EngineError` if a rank has been lost. For an owner that is not collecting steps."""

    def reset(self) -> None:
        """Forgets every request and every step in flight, for a new scheduler."""
        self.slots.clear()
        if self.chooser:
            self.chooser.reset()

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    def _open_storage(self, config: EngineConfig, memory: BlockMemory) -> None:
        """For a runner with real weights, whose blocks may go to disk or to another engine."""
        if config.disk_folder or config.role:
            self.identity = identity(config)
        if config.disk_folder:
            self._disk = DiskTier(Path(config.disk_folder), config.disk_bytes, memory)
            self.offload_tier = self._disk
