"""The seam between models and devices.

A backend has its own types for tensors, matrices and norms, and owns every layout. The classes here are generic in
those three. Models leave the parameters out, and so see only the opaque `Tensor`, `Matrix` and `Norm`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NewType, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from tokenmill.arrays import Array
from tokenmill.backends.step import SampledToken, Step
from tokenmill.models.rope import Rope
from tokenmill.models.spec import GELU_TANH, SILU, Activation
from tokenmill.stored import Stored

Tensor = NewType("Tensor", object)
"""Activations, with one row for each token of the step. Any number of ops may read one."""
Matrix = NewType("Matrix", object)
Norm = NewType("Norm", object)

T = TypeVar("T", default=Tensor)
M_co = TypeVar("M_co", default=Matrix, covariant=True)
N_co = TypeVar("N_co", default=Norm, covariant=True)
M_contra = TypeVar("M_contra", default=Matrix, contravariant=True)
N_contra = TypeVar("N_contra", default=Norm, contravariant=True)


@dataclass(frozen=True)
class UngatedActivation:
    """x * sigmoid(x * (slope + cubic * s + quintic * s^2)), where s is x^2 up to 49. The default is SiLU."""

    slope: float = 1
    cubic: float = 0
    quintic: float = 0


# Fitted to the exact GELU, from which it differs by less than 3e-5.
GELU = UngatedActivation(1.5950158, 0.0740113, -0.00070303)
UNGATED_GELU_TANH = UngatedActivation(slope=GELU_TANH.slope, cubic=GELU_TANH.cubic)


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionLayer(Generic[N_co]):
    cache_index: int
    """The layer, among this rank's, whose place in the cache it uses."""
    stores_kv: bool = True
    """False if it reads another's."""
    logit_rows_only: bool = False
    """Whether its queries and angles have been through `select_logit_rows`. Such a layer cannot store KV."""
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    query_norm: N_co | None = None
    key_norm: N_co | None = None
    value_norm: N_co | None = None
    k_equals_v: bool = False
    """Whether `qkv` has no values: they are its keys, before those are normed and rotated."""
    bidirectional_images: bool = False
    """Whether an image's token also sees the rest of its image. The window still hides what lies before it."""
    sinks: NDArray[np.float32] | None = None
    """For each head, a score that takes its share of the softmax and adds nothing."""
    causal: bool = True
    """If not, a token sees the whole of its chunk. The window still hides what lies before it."""

    def __post_init__(self) -> None:
        if self.logit_rows_only and self.stores_kv:
            raise ValueError("a layer that stores KV needs every row")

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_size

    @property
    def qkv_width(self) -> int:
        if not self.stores_kv:
            return self.query_width
        if self.k_equals_v:
            return self.query_width + self.kv_width
        return self.query_width + 2 * self.kv_width


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvLayer:
    """A depthwise causal convolution. Its recurrent state is its last `kernel_size - 1` inputs."""

    taps: NDArray[np.float32]
    """[tap, channel], with the oldest input's first."""
    bias: NDArray[np.float32]

    @property
    def kernel_size(self) -> int:
        return len(self.taps)

    @property
    def width(self) -> int:
        return len(self.bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaRuleLayer(Generic[N_co]):
    """Gated DeltaNet, between its projections. For each token and value head, with S its [key, value] matrix:

    q, k, v = silu(conv(q, k, v))
    q = q / sqrt(q.q + UNIT_EPSILON) / sqrt(key_head_size)
    k = k / sqrt(k.k + UNIT_EPSILON)
    S = S * exp(decay_rate * softplus(a + decay_bias))
    S = S + outer(k, sigmoid(b) * (v - k @ S))
    out = norm(q @ S) * silu(z)
    """

    num_key_heads: int
    key_head_size: int
    value_head_size: int
    key_heads: tuple[int, ...]
    """For each value head, the head of q and k that it uses."""
    conv: ConvLayer
    """Over q, k and v, side by side."""
    decay_rates: NDArray[np.float32]
    """-exp(A_log), for each value head."""
    decay_biases: NDArray[np.float32]
    """dt_bias, for each value head."""
    norm: N_co
    """As wide as a value head."""

    @property
    def num_heads(self) -> int:
        """Of values."""
        return len(self.key_heads)

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_head_size

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_head_size


UNIT_EPSILON = 1e-6
"""Under the root that scales the delta rule's q and k to unit length, whatever the model's own epsilon."""


@dataclass(frozen=True)
class Update(Generic[N_co]):
    """What happens to a block's output before it joins the residual."""

    norm: N_co | None = None
    scale: float = 1
    sum_scale: float = 1
    """Multiplies the whole residual, once the output has joined it."""


UNCHANGED: Update[Any] = Update()


@dataclass(frozen=True)
class Linear:
    """[outputs, inputs] parts to be stacked, each with a bias or none with one."""

    parts: Sequence[Stored]
    biases: Sequence[Array] = ()


@dataclass(frozen=True)
class MoEWeights(Generic[M_co]):
    router: M_co
    gate_up: M_co
    down: M_co
    active: int
    normalized: bool
    """Whether the chosen experts' weights add up to one, rather than being shares of a softmax over all."""
    expert_scales: tuple[float, ...] = ()
    """If given, multiplies each expert's weight last. It has all experts, even on a rank that holds only some."""


class Ops(Protocol[T, M_contra, N_contra]):
    """What a forward pass may do. It must not branch on data, since a backend may record it once.

    No op changes its inputs, apart from those called `residual`. Every pass must use the same layer objects.
    """

    # A step's inputs and outputs.

    def embed(self, table: M_contra) -> T:
        """The step's tokens, looked up in `table`. A chunk's `embeddings` replace some, with their first columns."""

    def lookup(self, table: M_contra) -> T:
        """As `embed`, but no row is replaced."""

    def image_features(self, first_column: int, width: int) -> T:
        """Those columns of the chunks' `embeddings`, and zeros for the other tokens."""

    def zeros(self, width: int) -> T: ...

    def rope_angles(self, rope: Rope) -> T:
        """The rotation for each token's position. If the rope has `axes`, that is `Chunk.rope_position`."""

    def select_logit_rows(self, x: T) -> T:
        """Only the rows whose logits the step asked for."""

    # Small ops, from which a new layer can be composed.

    def add(self, a: T, b: T) -> T: ...

    def multiply(self, a: T, b: T) -> T: ...

    def scale(self, x: T, factor: float) -> T: ...

    def softcap(self, x: T, cap: float) -> T:
        """cap * tanh(x / cap)"""

    def sigmoid_gate(self, x: T, gate: T) -> T:
        """x * sigmoid(gate). The gate is as wide as `x`, or has one column."""

    def split(self, x: T, widths: Sequence[int]) -> Sequence[T]:
        """Runs of columns, which together are all of them."""

    def concat(self, a: T, b: T) -> T:
        """The columns of `a`, and then those of `b`."""

    def norm(self, x: T, norm: N_contra) -> T:
        """If `x` is several heads as wide as the norm, each is normed alone. It may be a `residual`."""

    def activate(self, x: T, activation: UngatedActivation) -> T: ...

    # Fused ops.

    def add_norm(self, x: T, residual: T, norm: N_contra | None, update: Update[N_contra] = UNCHANGED) -> T:
        """Adds `x` to `residual` in place, and returns the sum's norm. With no `norm`, a copy of the sum."""

    def linear(self, x: T, weights: M_contra) -> T:
        """Also applies the activation that the matrix was made with, if any."""

    def experts(self, x: T, moe: MoEWeights[M_contra], router_input: T | None = None) -> T:
        """For each row, the weighted sum of the gated MLPs that the router chooses. By default, it reads `x`."""

    # Ops on the cache.

    def rope_and_store(self, qkv: T, angles: T, layer: AttentionLayer[N_contra]) -> T:
        """Norms and rotates queries and keys, and stores keys and values. Returns the queries, for `attend` only.

        Unless the layer `stores_kv`, `qkv` has only queries.
        """

    def attend(self, queries: T, layer: AttentionLayer[N_contra]) -> T: ...

    def causal_conv(self, x: T, layer: ConvLayer) -> T:
        """Reads and writes recurrent state, as each chunk's `StateBlocks` say. Once in a pass for each `layer`."""

    def delta_rule(self, qkvz: T, ba: T, layer: DeltaRuleLayer[N_contra]) -> T:
        """The inputs' columns are all heads of q, of k, of v and of z, and all of b and of a.

        It keeps state as `causal_conv` does. `DeltaRulePlace` says how drafts are taken back.
        """


class StageOps(Ops[T, M_contra, N_contra], Protocol):
    """For a pipeline. Slot 0 is a layer's output, and slot 1 the residual."""

    def receive(self, slot: int, width: int) -> T: ...

    def send(self, slot: int, x: T) -> None: ...


class EncoderOps(StageOps[T, M_contra, N_contra], Protocol):
    """For a model that reads whole texts. It receives embeddings and sends hidden states, both in slot 0."""

    def post_norm(self, x: T, residual: T, norm: N_contra) -> T:
        """Replaces `residual` by the norm of its sum with `x`, and returns that."""


class ParallelOps(StageOps[T, M_contra, N_contra], Protocol):
    """For the ranks of a tensor-parallel group. Each must make the same calls."""

    def all_reduce(self, x: T) -> T:
        """The sum of every rank's `x`, which it may overwrite."""

    def all_gather(self, x: T, widths: Sequence[int]) -> T:
        """Every rank's columns, side by side."""

    def embed_shard(self, table: M_contra, first_token: int) -> T:
        """`table` starts at `first_token`, and the other ranks have the rest."""

    def lookup_shard(self, table: M_contra, first_token: int) -> T:
        """As `embed_shard`, but no row is replaced."""

    def dispatch(self, x: T, moe: MoEWeights[M_contra], router_input: T | None = None) -> T:
        """As `experts`, with each rank holding an equal run of them."""


Forward: TypeAlias = Callable[[Any], Any]
"""Takes the backend's `Ops`. Returns the logits, or None from a stage that passes its work on."""


class BlockMemory(Protocol):
    """A KV cache's blocks as opaque bytes, which only an engine with the same fingerprint can use."""

    @property
    def block_bytes(self) -> int: ...

    def read(self, block: int, into: NDArray[np.uint8], /) -> None:
        """May be called from another thread, during a step."""

    def write(self, block: int, packed: NDArray[np.uint8], /) -> None: ...


class Program(Protocol):
    """A forward pass bound to its KV cache."""

    def run(self, step: Step) -> list[SampledToken]:
        """A token for each logit row, in order. Every chunk's KV is stored before any chunk attends."""

    def logits(self) -> NDArray[np.float32]:
        """The last step's logit rows."""

    def sent(self) -> NDArray[np.float32] | None:
        """What the last step passed to `send` in slot 0, if anything. Rows of padding may follow its own."""


class Backend(Protocol[M_co, N_co]):
    """What a model is built with. A real one can also `compile` the model into a `Program`."""

    def matrix(self, weights: Linear, name: str = "", sensitive: bool = False) -> M_co:
        """`name` labels the profile. A `sensitive` one is a table of the vocabulary."""

    def lookup_table(self, weights: Linear, name: str = "") -> M_co:
        """A table that only `lookup` reads. A step needs few of its rows, so a backend may leave it on disk."""
        return self.matrix(weights, name, sensitive=True)

    def gated_matrix(self, gate_up: Linear, activation: Activation = SILU, name: str = "") -> M_co:
        """`linear` gives activation(gate(x), up(x))."""

    def expert_matrices(
        self, router: Linear, gate_ups: Sequence[Linear], downs: Sequence[Linear], activation: Activation
    ) -> tuple[M_co, M_co, M_co]:
        """For `MoEWeights`. The router is never rounded."""

    def norm(self, weight: Array, epsilon: float) -> N_co: ...


class EncoderBackend(Backend[M_co, N_co], Protocol):
    def activated_matrix(self, weights: Linear, activation: UngatedActivation, name: str = "") -> M_co: ...

    def layer_norm(self, weight: Array, bias: Array, epsilon: float) -> N_co: ...


AnyBackend: TypeAlias = Backend[Any, Any]
"""Where a real backend is handed to a model, which from then on sees its handles as opaque."""
