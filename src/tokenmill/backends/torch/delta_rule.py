"""The gated delta rule over paged state, in plain PyTorch. Nothing waits for the device, so it can be captured.

A segment of tokens is computed at once. With S the matrix before it, and d(t, s) the decay from after token s to
after token t, the update that each token writes is

    u[t] = beta[t] * (v[t] - d(t, start) * k[t] @ S - sum(d(t, s) * (k[t] . k[s]) * u[s] for s < t))

That is a triangular system, and S only multiplies its right side. So it is solved for all segments together, and only
a few products run in turn.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.ops import UNIT_EPSILON, DeltaRuleLayer
from tokenmill.backends.torch import plain
from tokenmill.backends.torch.cache import KvCache
from tokenmill.backends.torch.conv import Convolution
from tokenmill.backends.torch.paged_rows import PagedRows
from tokenmill.backends.torch.segments import SegmentGroup
from tokenmill.backends.torch.states import StateBatch
from tokenmill.backends.torch.weights import Norm

_OWN_SLOT = 0
_SNAPSHOT_SLOT = 1


class _Tokens(NamedTuple):
    """Each is [row, value head, column], or for a group [segment, chunk and value head, token, column]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    betas: Tensor
    log_decays: Tensor


class DeltaRule:
    def __init__(self, layer: DeltaRuleLayer[Norm], cache: KvCache) -> None:
        device = cache.stripes.device
        place = cache.map.delta_rule_places[layer]
        self._layer = layer
        self._conv = Convolution(layer.conv, cache)
        self._key_heads = torch.tensor(layer.key_heads, device=device)
        self._decay_rates = torch.tensor(layer.decay_rates, device=device)
        self._decay_biases = torch.tensor(layer.decay_biases, device=device)
        matrix_offsets = [place.own_offset, place.snapshot_offset]
        self._matrices = PagedRows(cache, layer.value_width * layer.key_head_size, matrix_offsets)
        self._num_gate_rows = place.gates.rows
        gate_offsets = [place.gates.offset + row * place.gate_row_bytes for row in range(place.gates.rows)]
        self._gates = PagedRows(cache, 2 * layer.num_heads, gate_offsets)

    def __call__(self, qkvz: Tensor, ba: Tensor, batch: StateBatch) -> Tensor:
        assert batch.segments is not None
        qkv, z = qkvz.tensor_split([self._layer.conv.width], 1)
        tokens = self._tokens(*self._convolve_and_log(qkv.float(), ba.float(), batch))
        out = torch.empty_like(tokens.values)
        for group in batch.segments.groups:
            out[group.rows] = self._recur(tokens, group, batch)
        normed = plain.norm(out[: len(z)], self._layer.norm).flatten(1)
        return (normed * functional.silu(z.float())).to(qkvz.dtype)

    def _convolve_and_log(self, qkv: Tensor, ba: Tensor, batch: StateBatch) -> tuple[Tensor, Tensor]:
        """Rows for the step's tokens, for those that it replays, and last for `NO_ROW`."""
        assert batch.segments is not None
        later_qkv = [qkv.new_zeros(1, qkv.shape[1])]
        # A beta of 0 and a decay of 1 leave the matrices as they are.
        later_ba = [ba.new_full((1, ba.shape[1]), -torch.inf)]
        if batch.segments.replayed is not None:
            states, positions = batch.segments.replayed
            later_qkv.insert(0, self._conv.replay(batch, states, positions))
            later_ba.insert(0, self._gates.read(batch, states, positions % self._num_gate_rows))
        if batch.segments.drafts is not None:
            states, positions, rows = batch.segments.drafts
            self._gates.write(batch, states, positions % self._num_gate_rows, ba[rows])
        return torch.cat([self._conv(qkv, batch), *later_qkv]), torch.cat([ba, *later_ba])

    def _tokens(self, convolved: Tensor, ba: Tensor) -> _Tokens:
        layer = self._layer
        both, values = functional.silu(convolved).tensor_split([2 * layer.key_width], 1)
        both = torch.unflatten(both, 1, (2, layer.num_key_heads, layer.key_head_size))
        both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + UNIT_EPSILON)
        queries, keys = both.index_select(2, self._key_heads).unbind(1)
        b, a = ba.tensor_split(2, 1)
        return _Tokens(
            queries=queries * layer.key_head_size**-0.5,
            keys=keys,
            values=torch.unflatten(values, 1, (layer.num_heads, -1)).contiguous(),
            betas=b.sigmoid()[..., None],
            log_decays=(self._decay_rates * functional.softplus(a + self._decay_biases))[..., None],
        )

    def _recur(self, tokens: _Tokens, group: SegmentGroup, batch: StateBatch) -> Tensor:
        """[segment, chunk, token, value head, column]"""
        layer = self._layer
        own = _Tokens(*(each[group.rows].transpose(2, 3).flatten(1, 2) for each in tokens))
        from_start = own.log_decays.cumsum(-2).exp()
        between = _decays_between(own.log_decays)
        # A segment's updates are `written - erased @ S`.
        solved = own.betas * torch.cat([own.values, from_start * own.keys], -1)
        if group.rows.shape[-1] > 1:
            overlaps = own.betas * between * (own.keys @ own.keys.mT)
            solved = torch.linalg.solve_triangular(overlaps, solved, upper=False, unitriangular=True)
        written, erased = solved.tensor_split([layer.value_head_size], -1)
        readers = torch.cat([erased, from_start * own.queries], -2)
        scores = between * (own.queries @ own.keys.mT)
        keys_at_end = own.keys.mT * between[..., -1:, :]

        slots = torch.where(group.reads == group.writes, _OWN_SLOT, _SNAPSHOT_SLOT)
        matrices = self._matrices.read(batch, group.reads, slots).view(-1, layer.key_head_size, layer.value_head_size)
        outputs = []
        for segment in range(len(group.rows)):
            known, recalled = (readers[segment] @ matrices).tensor_split(2, 1)
            updates = written[segment] - known
            outputs.append(torch.baddbmm(recalled, scores[segment], updates))
            matrices.mul_(from_start[segment, :, -1:]).baddbmm_(keys_at_end[segment], updates)
            if segment in group.own_saves:
                self._matrices.write(batch, group.own_saves[segment], _OWN_SLOT, matrices)
            if segment in group.snapshot_saves:
                self._matrices.write(batch, group.snapshot_saves[segment], _SNAPSHOT_SLOT, matrices)
        return torch.unflatten(torch.stack(outputs), 1, (-1, layer.num_heads)).transpose(2, 3)


def _decays_between(log_decays: Tensor) -> Tensor:
    """[..., t, s]: d(t, s), or 0 where s comes after t.

    Each is summed on its own, since a difference of running sums would lose a slow decay that follows a fast one.
    """
    num_tokens = log_decays.shape[-2]
    return log_decays.expand(*log_decays.shape[:-1], num_tokens).tril(-1).cumsum(-2).exp().tril()
