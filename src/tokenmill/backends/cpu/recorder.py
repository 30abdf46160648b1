"""Records a forward pass as calls of the native program, and decides the form in which each tensor is held.

A quantized matmul needs its input quantized in that matrix's basis. If a tensor has no other reader, the op that makes
it writes that form directly. Otherwise the tensor holds floats, and each such matmul gets a quantized copy.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from types import ModuleType
from typing import Any

from tokenmill.backends.cache_map import FLOAT32_BYTES, CacheMap
from tokenmill.backends.cpu.packing import NativeMatrix, NativeNorm, Stack
from tokenmill.backends.cpu.tables import MappedTable
from tokenmill.backends.ops import (
    UNCHANGED,
    AttentionLayer,
    ConvLayer,
    DeltaRuleLayer,
    EncoderOps,
    MoEWeights,
    UngatedActivation,
    Update,
)
from tokenmill.models.rope import Rope
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.parallel import GROUP


@dataclass(eq=False)
class CpuTensor:
    rows: int
    width: int
    can_quantize: bool = False
    """Whether the op that makes it can write it quantized."""
    quantized_for: NativeMatrix | None = None

    @property
    def layout(self) -> tuple[int, int, bool]:
        return self.rows, self.width, self.quantized_for is not None


@dataclass(eq=False)
class NativeCall:
    """A method of the native program, and its arguments. Those that are tensors will be given buffers."""

    method: str
    arguments: list[Any]

    @property
    def tensors(self) -> list[CpuTensor]:
        return [each for each in self.arguments if isinstance(each, CpuTensor)]


class Recorder(EncoderOps[CpuTensor, Stack, NativeNorm]):
    def __init__(self, kernels: ModuleType, cache_map: CacheMap, limits: Limits) -> None:
        self._kernels = kernels
        self._cache_map = cache_map
        self._max_tokens = limits.max_step_tokens
        self._max_logit_rows = limits.max_logit_rows
        self._calls: list[NativeCall] = []
        self._copies: list[NativeCall] = []
        self.mapped_tables: list[MappedTable] = []
        """Each step must hand the program its rows of these, in this order."""
        self.sent_width = 0
        self.receives = False

    def finish(self, logits: CpuTensor | None) -> list[NativeCall]:
        """The calls to replay, without the copies that turned out to be needless."""
        if logits:
            self._record("sample", logits)
        users: dict[CpuTensor, list[NativeCall]] = defaultdict(list)
        for call in self._calls:
            for tensor in call.tensors:
                users[tensor].append(call)

        merged: dict[CpuTensor, CpuTensor] = {}
        needless = set()
        for call in self._copies:
            source, copy = call.tensors
            if copy.quantized_for is None:
                # Its op may as well overwrite a tensor that nothing reads later.
                is_needless = users[source][-1] is call
            else:
                # The two users are the op that made the tensor, and this copy.
                is_needless = source.can_quantize and len(users[source]) == 2
            if is_needless:
                merged[copy] = merged.get(source, source)
                merged[copy].quantized_for = copy.quantized_for
                needless.add(call)

        def resolved(argument: Any) -> Any:
            return merged.get(argument, argument) if isinstance(argument, CpuTensor) else argument

        kept = [call for call in self._calls if call not in needless]
        return [replace(call, arguments=list(map(resolved, call.arguments))) for call in kept]

    def embed(self, table: Stack) -> CpuTensor:
        return self._make(CpuTensor(self._max_tokens, table.first.columns), "embed", table.first)

    def lookup(self, table: Stack) -> CpuTensor:
        if isinstance(table, MappedTable):
            self.mapped_tables.append(table)
            return self._make(CpuTensor(self._max_tokens, table.stored.columns), "looked_up")
        return self._make(CpuTensor(self._max_tokens, table.first.columns), "lookup", table.first)

    def image_features(self, first_column: int, width: int) -> CpuTensor:
        return self._make(CpuTensor(self._max_tokens, width), "image_features", first_column)

    def zeros(self, width: int) -> CpuTensor:
        return self._make(CpuTensor(self._max_tokens, width), "zeros")

    def rope_angles(self, rope: Rope) -> CpuTensor:
        native = self._kernels.Rope(frequencies=rope.frequencies.tolist(), scale=rope.scale, axes=rope.axes)
        return self._make(CpuTensor(self._max_tokens, 2 * len(rope.frequencies)), "rope_angles", native)

    def select_logit_rows(self, x: CpuTensor) -> CpuTensor:
        return self._make(CpuTensor(self._max_logit_rows, x.width), "select_logit_rows", x)

    def add(self, a: CpuTensor, b: CpuTensor) -> CpuTensor:
        return self._make(_like(a), "add", a, b)

    def multiply(self, a: CpuTensor, b: CpuTensor) -> CpuTensor:
        return self._make(_like(a), "multiply", a, b)

    def scale(self, x: CpuTensor, factor: float) -> CpuTensor:
        return self._make(_like(x), "scale", x, factor)

    def softcap(self, x: CpuTensor, cap: float) -> CpuTensor:
        # In place, since a second buffer of logits would be large.
        capped = self._copy(x)
        self._record("softcap", capped, cap)
        return capped

    def sigmoid_gate(self, x: CpuTensor, gate: CpuTensor) -> CpuTensor:
        return self._make(_like(x), "sigmoid_gate", x, gate)

    def split(self, x: CpuTensor, widths: Sequence[int]) -> list[CpuTensor]:
        if sum(widths) != x.width:
            raise ValueError("split: shapes differ")
        pieces = []
        first_column = 0
        for width in widths:
            pieces.append(self._make(_like(x, width), "slice", x, first_column))
            first_column += width
        return pieces

    def concat(self, a: CpuTensor, b: CpuTensor) -> CpuTensor:
        return self._make(_like(a, a.width + b.width), "concat", a, b)

    def norm(self, x: CpuTensor, norm: NativeNorm) -> CpuTensor:
        return self._make(_like(x), "norm", x, norm)

    def activate(self, x: CpuTensor, activation: UngatedActivation) -> CpuTensor:
        return self._make(_like(x), "activate", x, self._kernels.UngatedActivation(*astuple(activation)))

    def add_norm(
        self, x: CpuTensor, residual: CpuTensor, norm: NativeNorm | None, update: Update[NativeNorm] = UNCHANGED
    ) -> CpuTensor:
        native = self._kernels.Update(norm=update.norm, scale=update.scale, sum_scale=update.sum_scale)
        # The kernel uses its input as scratch.
        return self._make(_like(x), "add_norm", self._copy(x), native, residual, norm)

    def post_norm(self, x: CpuTensor, residual: CpuTensor, norm: NativeNorm) -> CpuTensor:
        return self._make(_like(x), "post_norm", x, residual, norm)

    def linear(self, x: CpuTensor, weights: Stack) -> CpuTensor:
        if weights.first.quantized:
            x = self._copy(x, quantized_for=weights.first)
        out = CpuTensor(x.rows, weights.outputs, can_quantize=weights.is_activated)
        return self._make(out, "linear", x, weights.segments)

    def experts(self, x: CpuTensor, moe: MoEWeights[Stack], router_input: CpuTensor | None = None) -> CpuTensor:
        gate_up = moe.gate_up.first
        down = moe.down.first
        scores = self.linear(router_input or x, moe.router)
        router = self._kernels.Router(active=moe.active, normalized=moe.normalized, expert_scales=moe.expert_scales)
        rows = x.rows * moe.active
        scratch = _input_of(gate_up, rows), _input_of(down, rows), CpuTensor(rows, down.outputs)
        out = CpuTensor(x.rows, down.outputs)
        return self._make(out, "experts", x, scores, router, gate_up, down, *scratch)

    def rope_and_store(self, qkv: CpuTensor, angles: CpuTensor, layer: AttentionLayer[NativeNorm]) -> CpuTensor:
        if qkv.width != layer.qkv_width:
            raise ValueError("rope_and_store: shapes differ")
        # The kernel rotates in place, and `attend` reads the queries from where they lie.
        rotated = self._copy(qkv)
        self._record("rope_and_store", rotated, angles, self._attention_layer(layer))
        return rotated

    def attend(self, queries: CpuTensor, layer: AttentionLayer[NativeNorm]) -> CpuTensor:
        return self._make(_like(queries, layer.query_width), "attend", queries, self._attention_layer(layer))

    def causal_conv(self, x: CpuTensor, layer: ConvLayer) -> CpuTensor:
        return self._make(_like(x), "causal_conv", x, self._conv_layer(layer))

    def delta_rule(self, qkvz: CpuTensor, ba: CpuTensor, layer: DeltaRuleLayer[NativeNorm]) -> CpuTensor:
        place = self._cache_map.delta_rule_places[layer]
        native = self._kernels.DeltaRuleLayer(
            key_heads=layer.num_key_heads,
            key_size=layer.key_head_size,
            value_size=layer.value_head_size,
            key_head_of=layer.key_heads,
            conv=self._conv_layer(layer.conv),
            decay_rates=layer.decay_rates.tolist(),
            decay_biases=layer.decay_biases.tolist(),
            norm=layer.norm,
            own_offset=place.own_offset,
            snapshot_offset=place.snapshot_offset,
            gates=self._kernels.Ring(**asdict(place.gates)),
            gate_row_floats=place.gate_row_bytes // FLOAT32_BYTES,
        )
        # A thread writes one head, so it can quantize only if that is whole groups.
        out = CpuTensor(qkvz.rows, layer.value_width, can_quantize=layer.value_head_size % GROUP == 0)
        return self._make(out, "delta_rule", qkvz, ba, native)

    def receive(self, slot: int, width: int) -> CpuTensor:
        self.receives = True
        return self._make(CpuTensor(self._max_tokens, width), "receive", slot)

    def send(self, slot: int, x: CpuTensor) -> None:
        if x.rows < self._max_tokens:
            # The kernel sends as many rows as the step has tokens.
            x = self._make(CpuTensor(self._max_tokens, x.width), "slice", x, 0)
        self.sent_width = x.width
        self._record("send", slot, x)

    def _record(self, method: str, *arguments: Any) -> None:
        self._calls.append(NativeCall(method, list(arguments)))

    def _make(self, out: CpuTensor, method: str, *inputs: Any) -> CpuTensor:
        self._record(method, *inputs, out)
        return out

    def _copy(self, x: CpuTensor, quantized_for: NativeMatrix | None = None) -> CpuTensor:
        copy = self._make(CpuTensor(x.rows, x.width, quantized_for=quantized_for), "slice", x, 0)
        self._copies.append(self._calls[-1])
        return copy

    def _conv_layer(self, layer: ConvLayer) -> Any:
        place = self._cache_map.conv_places[layer]
        return self._kernels.ConvLayer(
            taps=layer.taps.tolist(),
            bias=layer.bias.tolist(),
            own=self._kernels.Ring(**asdict(place.own)),
            snapshot=self._kernels.Ring(**asdict(place.snapshot)),
        )

    def _attention_layer(self, layer: AttentionLayer[NativeNorm]) -> Any:
        place = self._cache_map.kv_places[layer]
        return self._kernels.AttentionLayer(
            table=place.table,
            offset=place.offset_bytes,
            query_heads=layer.num_heads,
            kv_heads=layer.num_kv_heads,
            head_size=layer.head_size,
            window=layer.window or 0,
            scale=layer.scale,
            query_norm=layer.query_norm,
            key_norm=layer.key_norm,
            value_norm=layer.value_norm,
            sinks=[] if layer.sinks is None else layer.sinks.tolist(),
            causal=layer.causal,
            bidirectional_images=layer.bidirectional_images,
            stores_kv=layer.stores_kv,
            k_equals_v=layer.k_equals_v,
            logit_rows_only=layer.logit_rows_only,
        )


def _like(x: CpuTensor, width: int | None = None) -> CpuTensor:
    """The output of an op that writes whole rows, and so can quantize them."""
    return CpuTensor(x.rows, x.width if width is None else width, can_quantize=True)


def _input_of(matrix: NativeMatrix, rows: int) -> CpuTensor:
    return CpuTensor(rows, matrix.columns, quantized_for=matrix if matrix.quantized else None)
