"""Runs steps on a group of ranks."""

from collections import Counter
from dataclasses import replace

import msgspec

from tokenmill.backends.ops import BlockMemory
from tokenmill.backends.step import SampledToken, Step
from tokenmill.errors import SettingsError
from tokenmill.ipc.messages import DeviceUse
from tokenmill.scheduler.delta import GrammarMasks, StepDelta
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.memory import format_bytes
from tokenmill.telemetry.kernel_check import KernelCheck
from tokenmill.telemetry.progress import Progress
from tokenmill.worker.config import EngineConfig, RankMemory
from tokenmill.worker.probes import GPU_PROBES, PROBES, check_finite, time_probes
from tokenmill.worker.ranks.blocks import After, RankBlocks
from tokenmill.worker.ranks.drafts import RemoteDrafter
from tokenmill.worker.ranks.group import Group
from tokenmill.worker.ranks.messages import (
    Assignment,
    Done,
    Draft,
    Drafted,
    Loaded,
    Machine,
    Masks,
    Probe,
    Run,
    StepMessage,
    own_version,
    stamp_of,
)
from tokenmill.worker.runner import Runner, RunnerOutput

# Until it has been timed, a draft is taken to cost this share of a one-token step.
_DRAFT_SHARE = 0.1


class ParallelRunner(Runner):
    """Ranks get each step's delta, and keep their own slots. Its own slots serve the drafter.

    After an `EngineError` it has no ranks.
    """

    def __init__(self, config: EngineConfig, on_progress: Progress) -> None:
        assert config.parallel is not None
        self._parallel = config.parallel
        self._num_ranks = len(config.parallel.needs)
        self._num_started_steps = 0
        self._num_collected_steps = 0
        self._remote_drafter: RemoteDrafter | None = None
        self._released_ids: list[int] = []
        """Also from steps that had no chunks, and so were not sent."""
        self._needs_masks = False
        is_gpu = config.platform.is_gpu
        self._group = Group(config.parallel, is_gpu, on_progress)
        try:
            self._assign(config, self._group.answers(Machine), is_gpu)
            loaded = self._group.answers(Loaded)
            links = self._group.connect("blocks", config.parallel.timeout)
            self._blocks = RankBlocks(links, [rank.block_bytes for rank in loaded])

            limits = replace(config.limits, blocks=loaded[0].blocks)
            check_finite(self._probe, limits, config.model.path)
            super().__init__(config, limits, time_probes(self._probe, limits, probes=GPU_PROBES if is_gpu else PROBES))
            self.rank_weight_bytes = [rank.weight_bytes for rank in loaded]
            self.kernel_check = KernelCheck.of_ranks([rank.kernel_check for rank in loaded])
            self.notices = [notice for rank in loaded for notice in rank.notices]
            self._initial_use = _total_use([rank.device for rank in loaded])
            self._open_storage(config, After(self._blocks, lambda: self._num_started_steps))
            if loaded[-1].drafter:
                _, step_seconds = self.probes[0]
                self._remote_drafter = RemoteDrafter(
                    info=loaded[-1].drafter,
                    seconds=_DRAFT_SHARE * step_seconds,
                    ask=self._ask_for_drafts,
                    is_idle=lambda: self._num_collected_steps == self._num_started_steps,
                )
                self.add_drafter(self._remote_drafter)
        except BaseException:
            self._group.close()
            raise

    def update_slots(self, delta: StepDelta) -> None:
        super().update_slots(delta)
        self._released_ids += delta.released_ids

    def forward(self, delta: StepDelta) -> None:
        run = Run(
            released_ids=self._released_ids,
            new_requests=delta.new_requests,
            chunks=delta.chunks,
            needs_masks=delta.needs_masks,
        )
        self._start(run)
        if self._remote_drafter:
            self._remote_drafter.note_step(chunk.request_id for chunk in delta.chunks)
        self._released_ids = []
        self._needs_masks = delta.needs_masks

    def sample(self, masks: GrammarMasks) -> None:
        if self._needs_masks:
            self._tell(range(self._num_ranks - self._parallel.split.tp_size, self._num_ranks), Masks(masks))

    def collect(self) -> RunnerOutput:
        if self._blocks.fault:
            self.watch()
        answers = self._group.answers(Done)
        self._num_collected_steps += 1
        stage_leaders = answers[:: self._parallel.split.tp_size]
        return RunnerOutput(
            sampled=stage_leaders[-1].sampled,
            seconds=sum(leader.use.seconds for leader in stage_leaders),
            device=_total_use([answer.device for answer in answers]),
            ranks=[answer.use for answer in answers],
        )

    def memory(self) -> BlockMemory:
        num_steps = self._num_started_steps
        return After(self._blocks, lambda: num_steps)

    def device_use(self) -> DeviceUse | None:
        return self._initial_use

    def watch(self) -> None:
        self._group.listen(0)
        if self._blocks.fault:
            self._group.fail(self._blocks.fault)

    def close(self) -> None:
        super().close()
        self._group.close()

    def _ask_for_drafts(self, draft: Draft) -> Drafted:
        self._group.tell(self._num_ranks - 1, draft)
        return self._group.answer(self._num_ranks - 1, Drafted)

    def _probe(self, step: Step) -> list[SampledToken]:
        self._start(Probe(step))
        return self.collect().sampled

    def _start(self, message: Run | Probe) -> None:
        self._num_started_steps += 1
        self._tell(range(self._num_ranks), message)

    def _tell(self, ranks: range, message: StepMessage) -> None:
        encoded = msgspec.Raw(msgspec.msgpack.encode(message))
        for rank in ranks:
            self._group.tell(rank, encoded)

    def _assign(self, config: EngineConfig, machines: list[Machine], is_gpu: bool) -> None:
        group = self._group
        needs = self._parallel.needs
        limits = config.limits
        hosts = [host for host, _ in group.addresses]
        for rank, machine in enumerate(machines):
            if machine.version != own_version():
                raise SettingsError(f"{group.name(rank)} has Tokenmill {machine.version}, but this is {own_version()}.")
            # The plan was for this machine's memory, and for one rank on each.
            if self._parallel.on_ray and not is_gpu:
                sharing = [need for need, host in zip(needs, hosts, strict=True) if host == hosts[rank]]
                limits = _fitted(limits, sharing, machine.free_bytes, group.name(rank))
        stamp = stamp_of(config.model.open())
        drafter = config.model.drafter
        drafter_stamp = stamp_of(drafter.open()) if drafter and drafter.path != config.model.path else ""
        counts = Counter(hosts)
        for rank, (machine, need) in enumerate(zip(machines, needs, strict=True)):
            threads = self._parallel.threads or max(1, machine.threads // counts[hosts[rank]])
            own = msgspec.structs.replace(
                config, limits=limits, threads=threads, weight_bytes=need.weights, lexicon=None, role=None
            )
            group.tell(
                rank, Assignment(config=own, addresses=group.addresses, stamp=stamp, drafter_stamp=drafter_stamp)
            )


def _fitted(limits: Limits, needs: list[RankMemory], free_bytes: int, name: str) -> Limits:
    fixed_bytes = sum(need.weights + need.running for need in needs)
    block_bytes = sum(need.block for need in needs)
    needed_bytes = fixed_bytes + block_bytes * limits.cache.max_blocks(limits.max_model_len, limits.max_step_tokens)
    if needed_bytes > free_bytes:
        raise SettingsError(
            f"The machine of {name} has {format_bytes(free_bytes)} free, but its ranks need "
            f"{format_bytes(needed_bytes)} for {limits.max_model_len:,} tokens of context. Lower --max-model-len or "
            "--quantization, or move layers with --pipeline-layers."
        )
    return replace(limits, blocks=min(limits.blocks, (free_bytes - fixed_bytes) // block_bytes))


def _total_use(devices: list[DeviceUse | None]) -> DeviceUse | None:
    """Memory is all GPUs' together, and activity their mean."""
    gpus = [device for device in devices if device]
    if not gpus:
        return None
    return DeviceUse(
        used_bytes=sum(gpu.used_bytes for gpu in gpus),
        total_bytes=sum(gpu.total_bytes for gpu in gpus),
        busy_seconds=sum(gpu.busy_seconds for gpu in gpus) / len(gpus),
    )
