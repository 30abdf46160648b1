"""Finds the attention and recurrent layers of a forward pass, and each one's bytes in the cache's blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.backends.ops import AttentionLayer, ConvLayer, DeltaRuleLayer, Forward
from tokenmill.backends.step import Chunk
from tokenmill.backends.tracing import trace
from tokenmill.kv.layout import AttentionPlace, CacheLayout, StatePlace
from tokenmill.kv.spec import CacheSpec, FullAttentionSpec, RecurrentStateSpec, SlidingWindowSpec
from tokenmill.models.spec import delta_rule_state_spec
from tokenmill.settings import KvDtype
from tokenmill.sizing.limits import Limits

FLOAT32_BYTES = 4
_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Ring:
    """A convolution's last inputs. Position p is in row p % rows, so rejecting drafts needs no cursor."""

    offset: int
    """In bytes, within a state."""
    rows: int


@dataclass(frozen=True)
class ConvPlace:
    own: Ring
    """In a request's own state. It has a spare row for each token that may be drafted."""
    snapshot: Ring


@dataclass(frozen=True)
class DeltaRulePlace:
    """A state has the matrices as float32 [value head, key, value], then the convolution's ring, then the gates'.
    The native kernel keeps the same values in an order of its own, as strips of columns.

    A request's own matrices never take in a draft: a chunk leaves them as at `end - drafted`. Its drafts' inputs stay
    in the rings, and the next chunk first runs the `num_replayed` that were accepted again, with no output.
    """

    own_offset: int
    """Of the matrices, in bytes within a request's own state."""
    snapshot_offset: int
    conv: ConvPlace
    gates: Ring
    """Only in a request's own state. A row holds a draft's b and a, as they came. Without drafts, there is no row."""
    gate_row_bytes: int


class CacheMap:
    def __init__(self, forward: Forward, limits: Limits, kv_dtype: KvDtype = "float16", widening: int = 1) -> None:
        """Keys and values take `widening` times the bytes of `kv_dtype`, as float32 does twice those of float16."""
        arguments = [argument for call in trace(forward) for argument in call.arguments]
        attentions = [each for each in arguments if isinstance(each, AttentionLayer)]
        recurrents = [each for each in arguments if isinstance(each, ConvLayer | DeltaRuleLayer)]
        if len(set(recurrents)) < len(recurrents):
            raise ValueError("a recurrent layer has one state, so it can run only once in a forward pass")
        owners = _kv_owners(attentions)
        specs = [*map(_kv_spec, owners.values()), *map(_state_spec, recurrents)]
        layout = CacheLayout.of(limits.cache, specs, kv_dtype)

        self.num_blocks = limits.blocks
        self.num_tables = limits.cache.num_tables
        self.block_bytes = max(layout.block_bytes * widening, _CACHE_LINE_BYTES)
        self.kv_places: dict[AttentionLayer[Any], AttentionPlace] = {}
        for layer in attentions:
            place = layout.attention_places[list(owners).index(layer.cache_index)]
            self.kv_places[layer] = replace(place, offset_bytes=place.offset_bytes * widening)

        self._has_bidirectional_images = any(layer.bidirectional_images for layer in attentions)

        self.max_draft_tokens = limits.cache.max_draft_tokens
        self.conv_places: dict[ConvLayer, ConvPlace] = {}
        """Those of the delta rules' convolutions too."""
        self.delta_rule_places: dict[DeltaRuleLayer[Any], DeltaRulePlace] = {}
        self.own_state_bytes = 0
        self.snapshot_bytes = 0
        for index, recurrent in enumerate(recurrents, len(owners)):
            state = layout.state_places[index]
            if isinstance(recurrent, ConvLayer):
                self._place_conv(recurrent, state, skipped_bytes=0)
            else:
                self._place_delta_rule(recurrent, state)
            spec = _state_spec(recurrent)
            self.own_state_bytes = state.state_offset_bytes + spec.running_bytes(self.max_draft_tokens)
            self.snapshot_bytes = state.snapshot_offset_bytes + spec.state_bytes

    def _place_conv(self, layer: ConvLayer, state: StatePlace, skipped_bytes: int) -> ConvPlace:
        history = layer.kernel_size - 1
        self.conv_places[layer] = ConvPlace(
            own=Ring(state.state_offset_bytes + skipped_bytes, rows=history + self.max_draft_tokens),
            snapshot=Ring(state.snapshot_offset_bytes + skipped_bytes, rows=history),
        )
        return self.conv_places[layer]

    def _place_delta_rule(self, layer: DeltaRuleLayer[Any], state: StatePlace) -> None:
        matrix_bytes = layer.value_width * layer.key_head_size * FLOAT32_BYTES
        input_bytes = layer.conv.width * FLOAT32_BYTES
        conv = self._place_conv(layer.conv, state, skipped_bytes=matrix_bytes)
        self.delta_rule_places[layer] = DeltaRulePlace(
            own_offset=state.state_offset_bytes,
            snapshot_offset=state.snapshot_offset_bytes,
            conv=conv,
            gates=Ring(conv.own.offset + conv.own.rows * input_bytes, rows=self.max_draft_tokens),
            gate_row_bytes=_state_spec(layer).log_bytes_per_draft - input_bytes,
        )

    def stripe_bytes(self, unit_bytes: Callable[[AttentionLayer[Any]], int]) -> int:
        """Backends interleave blocks in stripes of the unit that their kernels read, if all layers have the same."""
        units = [unit_bytes(layer) for layer in self.kv_places]
        if len(set(units)) == 1 and self.block_bytes % units[0] == 0:
            return units[0]
        return self.block_bytes

    def check_images(self, chunk: Chunk) -> None:
        if self._has_bidirectional_images and chunk.visible_end(chunk.end - 1) > chunk.end:
            raise ValueError("a chunk ends inside an image whose tokens attend to each other")

    def check_state(self, chunk: Chunk, is_own_checked: bool = False) -> None:
        """Raises unless the chunk's state lies within the cache. The native kernels do the same for themselves.

        With `is_own_checked`, the blocks that it writes have passed before.
        """
        state = chunk.state
        if state is None or not self.conv_places:
            return
        if not is_own_checked:
            self._check_blocks(state.write, self.own_state_bytes)
        continues = state.read == state.write
        if not state.read and chunk.start:
            raise ValueError("a chunk after the first has no state to read")
        if state.read and not continues:
            self._check_blocks(state.read, self.snapshot_bytes)
        if self.delta_rule_places:
            self._check_drafts(chunk, continues)
        for position, blocks in state.snapshots:
            if not chunk.start < position <= chunk.end:
                raise ValueError("a snapshot lies outside its chunk")
            self._check_blocks(blocks, self.snapshot_bytes)

    def _check_drafts(self, chunk: Chunk, continues: bool) -> None:
        if not 0 <= chunk.drafted <= min(self.max_draft_tokens, chunk.end - chunk.start):
            raise ValueError("a chunk has more drafts than its state can take back")
        max_replayed = min(self.max_draft_tokens, chunk.start) if continues else 0
        if not 0 <= chunk.num_replayed <= max_replayed:
            raise ValueError("a chunk replays more drafts than its state has logged")

    def _check_blocks(self, blocks: list[int], num_bytes: int) -> None:
        if len(blocks) * self.block_bytes < num_bytes:
            raise ValueError("a state has too few blocks")
        if min(blocks) < 0 or max(blocks) >= self.num_blocks:
            raise ValueError("a block is outside the cache")


def _kv_owners(layers: list[AttentionLayer[Any]]) -> dict[int, AttentionLayer[Any]]:
    """The first layer with each cache index."""
    owners: dict[int, AttentionLayer[Any]] = {}
    for layer in layers:
        owner = owners.setdefault(layer.cache_index, layer)
        if (owner.num_kv_heads, owner.head_size) != (layer.num_kv_heads, layer.head_size):
            raise ValueError("layers that share KV must have the same KV heads")
    return owners


def _kv_spec(layer: AttentionLayer[Any]) -> CacheSpec:
    if layer.window:
        return SlidingWindowSpec(num_kv_heads=layer.num_kv_heads, head_size=layer.head_size, window=layer.window)
    return FullAttentionSpec(num_kv_heads=layer.num_kv_heads, head_size=layer.head_size)


def _state_spec(layer: ConvLayer | DeltaRuleLayer[Any]) -> RecurrentStateSpec:
    if isinstance(layer, DeltaRuleLayer):
        return delta_rule_state_spec(
            num_heads=layer.num_heads,
            key_head_size=layer.key_head_size,
            value_head_size=layer.value_head_size,
            conv_channels=layer.conv.width,
            kernel_size=layer.conv.kernel_size,
        )
    input_bytes = layer.width * FLOAT32_BYTES
    return RecurrentStateSpec(state_bytes=(layer.kernel_size - 1) * input_bytes, log_bytes_per_draft=input_bytes)
