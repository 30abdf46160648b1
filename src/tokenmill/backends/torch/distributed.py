"""What ranks say to each other within a step, through `torch.distributed`."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor

from tokenmill.backends.ops import MoEWeights, ParallelOps
from tokenmill.backends.step import Step
from tokenmill.backends.torch import plain
from tokenmill.backends.torch.cache import KvCache
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.torch.weights import Matrix, Norm
from tokenmill.models.spec import ModelSpec
from tokenmill.sizing.parallel import Part


class TPGroup:
    """One rank's view of the ranks of its stage, and of its two neighbours in the pipeline."""

    def __init__(self, part: Part, model: ModelSpec, like: Tensor) -> None:
        """`like` has the activations' device and type."""
        self.part = part
        self._hidden = model.hidden_size
        self._like = like
        self.passed: list[Tensor] = []
        """From the stage before, and then for the next."""
        num_own_experts = len(part.share(model.moes[0].num_experts)) if part.split.by_expert else 0
        self.expert_tokens = torch.zeros(num_own_experts, dtype=torch.int64)
        self._group: dist.ProcessGroup | None = None
        self._sending: list[dist.Work | None] = []

    def join(self) -> None:
        """Every rank must make every group."""
        tp_size = self.part.split.tp_size
        if tp_size == 1:
            return
        for stage in range(len(self.part.split.stages)):
            group = dist.new_group(list(range(stage * tp_size, (stage + 1) * tp_size)))
            if stage == self.part.stage:
                self._group = group

    def expect(self, step: Step) -> None:
        """Makes room for what the stage before will pass on. A rehearsal uses the zeros."""
        self.passed = []
        if not self.part.is_first:
            sizes = sum(chunk.end - chunk.start for chunk in step), self._hidden
            self.passed = [self._like.new_zeros(sizes), self._like.new_zeros(sizes, dtype=torch.float32)]

    def receive(self) -> None:
        for tensor in self.passed:
            dist.recv(tensor, self.part.rank - self.part.split.tp_size)

    def least(self, count: int) -> int:
        """Of all ranks'."""
        tensor = torch.tensor([count], device=self._like.device)
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)

    def pass_on(self) -> None:
        """The next stage may still be busy, so this waits only for the step before to have gone."""
        for work in filter(None, self._sending):
            work.wait()
        self._sending = [dist.isend(tensor, self.part.rank + self.part.split.tp_size) for tensor in self.passed]

    def all_reduce(self, x: Tensor) -> None:
        dist.all_reduce(x, group=self._group)

    def all_gather(self, x: Tensor) -> Tensor:
        """Each rank's rows in turn. All must have as many."""
        out = x.new_empty(self.part.split.tp_size, *x.shape)
        dist.all_gather(list(out), x.contiguous(), group=self._group)
        return out.flatten(0, 1)

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """The lists count rows, for each rank."""
        out = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), received, sent, group=self._group)
        return out


class TorchParallelOps(TorchOps, ParallelOps[Tensor, Matrix, Norm]):
    def __init__(
        self,
        kernels: ModuleType,
        cache: KvCache,
        last_sampled: Tensor,
        dtype: torch.dtype,
        head: Matrix | None,
        tp_group: TPGroup,
    ) -> None:
        super().__init__(kernels, cache, last_sampled, dtype, head)
        self._tp_group = tp_group

    def receive(self, slot: int, width: int) -> Tensor:
        return self._tp_group.passed[slot]

    def send(self, slot: int, x: Tensor) -> None:
        self._tp_group.passed[slot:] = [x.contiguous()]

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        self._tp_group.all_reduce(x)
        return x

    def embed_shard(self, table: Matrix, first_token: int) -> Tensor:
        return self._with_given(self.lookup_shard(table, first_token))

    def lookup_shard(self, table: Matrix, first_token: int) -> Tensor:
        tokens = self.batch.tokens - first_token
        own = tokens.clamp(0, table.outputs - 1)
        rows = torch.nn.functional.embedding(own, table.values[0]) * (own == tokens)[:, None]
        return self.all_reduce(rows)

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        parts = self._tp_group.all_gather(torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]))[None])
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def dispatch(self, x: Tensor, moe: MoEWeights[Matrix], router_input: Tensor | None = None) -> Tensor:
        """Every rank has all the rows. Each routes its share of them, and then they pool the results."""
        group = self._tp_group
        tp_size = group.part.split.tp_size
        rows_per_rank = -(-len(x) // tp_size)
        experts_per_rank = len(group.expert_tokens)
        own = slice(group.part.tp_rank * rows_per_rank, (group.part.tp_rank + 1) * rows_per_rank)
        own_rows = x[own]
        routed = own_rows if router_input is None else router_input[own]
        chosen, weights = plain.route(plain.linear(routed, moe.router).float(), moe, self._scales_of(moe))
        by_expert = chosen.flatten().argsort(stable=True)

        # First the counts for each expert, and then the rows themselves.
        outgoing = chosen.flatten().bincount(minlength=experts_per_rank * tp_size)
        incoming = group.all_to_all(outgoing, [experts_per_rank] * tp_size, [experts_per_rank] * tp_size)
        counts = torch.stack([outgoing, incoming]).view(2, tp_size, experts_per_rank).cpu()
        sent, received = counts.sum(2).tolist()
        group.expert_tokens += counts[1].sum(0)
        rows = group.all_to_all(own_rows[by_expert // moe.active], sent, received)

        if len(rows):
            # Each row has one expert here, which a score of one among zeros chooses with a weight of one.
            one_hot = torch.eye(experts_per_rank, device=x.device).repeat(tp_size, 1)
            scores = one_hot.repeat_interleave(incoming, 0, output_size=len(rows))
            rows = self._kernels.experts(rows, replace(moe, active=1, normalized=True), scores)
        results = group.all_to_all(rows, received, sent)[by_expert.argsort()]
        results = results.view(len(own_rows), moe.active, x.shape[1])
        mixed = (results * weights[..., None]).sum(1).to(x.dtype)
        padded = torch.nn.functional.pad(mixed, (0, 0, 0, rows_per_rank - len(own_rows)))
        return group.all_gather(padded)[: len(x)]
