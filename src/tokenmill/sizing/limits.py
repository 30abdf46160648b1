"""The sizes that the scheduler keeps to and the runner allocates for."""

from dataclasses import dataclass

BLOCK_SIZE = 16


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_seqs: int
    """At most `max_step_tokens` and `max_logit_rows`, so that every stream fits in every step."""
    max_step_tokens: int
    max_logit_rows: int
    blocks: int


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
