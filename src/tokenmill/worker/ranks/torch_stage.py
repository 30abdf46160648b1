"""A rank's part of the model on the torch backend."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from tokenmill.backends.ops import BlockMemory
from tokenmill.backends.step import Step, StepTooLarge
from tokenmill.backends.torch.distributed import TPGroup
from tokenmill.checkpoint import read_model_spec
from tokenmill.errors import EngineError
from tokenmill.ipc.messages import RankUse
from tokenmill.telemetry.progress import Progress
from tokenmill.worker.platforms.torch import TorchPlatform
from tokenmill.worker.platforms.torch_loading import TorchModels, take_device
from tokenmill.worker.ranks import rendezvous
from tokenmill.worker.ranks.context import RankContext
from tokenmill.worker.ranks.launch import LOOPBACK
from tokenmill.worker.ranks.messages import Done, Loaded
from tokenmill.worker.speculation.hidden_states import HiddenStateDrafter

# The driver decides when a rank has been waited for too long, and another's load may take very long.
_PATIENCE = timedelta(hours=6)
_SIOCGIFADDR = 0x8915


class TorchStage:
    def __init__(self, platform: TorchPlatform, rank: RankContext, on_progress: Progress) -> None:
        spec = rank.config
        part = rank.part
        hosts = [host for host, _ in rank.addresses]
        if part.rank:
            rendezvous.forward(rank.store_listener, rank.addresses[0], rank.secret)
        take_device(platform, spec.threads, hosts[: part.rank].count(hosts[part.rank]))
        like = torch.zeros(0, dtype=getattr(torch, platform.dtype), device=platform.device)
        _meet(hosts, part.rank, rank.store_listener, like.device)
        self._tp_group = TPGroup(part, read_model_spec(spec.model.open()), like)
        self._tp_group.join()
        self._models = models = TorchModels(platform, spec, on_progress, self._tp_group)
        [self._program] = models.programs
        self.drafter: HiddenStateDrafter | None = None
        self.loaded = Loaded(
            weight_bytes=models.weight_bytes,
            blocks=models.limits.blocks,
            block_bytes=self._program.cache.block_bytes,
            device=models.use(0),
            kernel_check=models.kernel_check,
        )

    def forward(self, step: Step) -> None:
        self._tp_group.expert_tokens.zero_()
        self._tp_group.expect(step)
        self._tp_group.receive()
        with _out_of_memory_is_fatal():
            self._program.forward(step)
        if not self._tp_group.part.is_last:
            self._tp_group.pass_on()

    def finish(self, step: Step) -> Done:
        with _out_of_memory_is_fatal():
            sampled, seconds = self._program.sample(step).wait()
        use = RankUse(seconds=seconds, expert_tokens=self._tp_group.expert_tokens.tolist())
        return Done(sampled=sampled, use=use, device=self._models.use(seconds))

    def memory(self) -> BlockMemory:
        return self._program.cache.aside()


@contextlib.contextmanager
def _out_of_memory_is_fatal() -> Iterator[None]:
    """The other ranks are in the middle of that step, so it cannot be tried again smaller."""
    try:
        yield
    except StepTooLarge:
        raise EngineError("the GPU ran out of memory; lower --gpu-memory-utilization") from None


def _meet(hosts: list[str], rank: int, listener: socket.socket, device: torch.device) -> None:
    """Left alone, the store would listen on every address, and gloo and NCCL on whichever they liked."""
    interface = _interface(hosts[rank])
    if interface:
        for name, value in (("GLOO_SOCKET_IFNAME", interface), ("NCCL_SOCKET_IFNAME", f"={interface}")):
            # Cluster images often set these, which must not take one machine's ranks off loopback.
            if hosts[rank] == LOOPBACK or name not in os.environ:
                os.environ[name] = value
    port = listener.getsockname()[1]
    descriptor = None if rank else listener.detach()
    store = dist.TCPStore(LOOPBACK, port, len(hosts), not rank, _PATIENCE, master_listen_fd=descriptor)  # type: ignore[attr-defined]
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE, world_size=len(hosts), rank=rank, store=store
    )


def _interface(address: str) -> str | None:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None
