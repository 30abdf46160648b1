"""What one layer keeps between steps. Each kind of spec has a manager in `kv/groups`."""

import msgspec

from tokenmill.settings import KvDtype

BLOCK_SIZE = 16
"""Tokens in a block of keys and values."""
MAX_DRAFT_TOKENS = 24
"""The most that one step may give a request, and so the most that a recurrent state must be able to take back."""


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class AttentionCacheSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    num_kv_heads: int
    head_size: int
    has_values: bool = True
    """False for latent attention, where one vector serves as both key and value."""

    def bytes_per_token(self, dtype: KvDtype = "float16") -> int:
        """Under int8, each head of a key or value also has a 32-bit scale."""
        head_bytes = {"int8": self.head_size + 4, "fp8": self.head_size, "float16": 2 * self.head_size}[dtype]
        num_vectors = 2 if self.has_values else 1
        return num_vectors * self.num_kv_heads * head_bytes


class FullAttentionSpec(AttentionCacheSpec, frozen=True, kw_only=True):
    """Keys and values for every token."""


class SlidingWindowSpec(AttentionCacheSpec, frozen=True, kw_only=True):
    """Keys and values for the last `window` tokens, the current one included."""

    window: int
    lag_tokens: int = 0
    """How far a drafter's layer may run behind the model's. Its blocks are kept for so many tokens longer."""


class RecurrentStateSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Float32 values that each token updates in place, so they do not grow with the context."""

    state_bytes: int
    """The state after some token. This is all that a snapshot holds."""
    log_bytes_per_draft: int = 0
    """What a running request keeps beside that, to take back a rejected draft."""

    def running_bytes(self, max_draft_tokens: int) -> int:
        return self.state_bytes + max_draft_tokens * self.log_bytes_per_draft


CacheSpec = FullAttentionSpec | SlidingWindowSpec | RecurrentStateSpec
