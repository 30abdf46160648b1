"""What a step changes in the runner's slots. It is plain data, so ranks get the very same."""

import msgspec

from tokenmill.backends.step import Sampling, StateBlocks
from tokenmill.kv.block_tables import TableChanges


class Tile(msgspec.Struct, array_like=True):
    """An image or a part of one, whose embeddings replace those of some tokens."""

    start: int
    digest: bytes
    rows: bytes = b""
    """32-bit floats."""
    count: int = 0
    grid_width: int = 0
    """As in `ImageSpan`."""
    is_bidirectional: bool = False
    """Whether its tokens attend to each other, so that no chunk may end among them."""


class NewRequest(msgspec.Struct, array_like=True, kw_only=True):
    """Opens a slot, with a request's first chunk, and again with its first after a preemption."""

    request_id: int
    num_prompt_tokens: int
    sampling: Sampling
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    tiles: list[Tile] = []
    cache_root: bytes | None = None
    """The root of its block hashes, which a draft model's cache needs too. None without prefix caching."""
    history_key: bytes | None = None
    """Names the earlier texts that it may draft from, and that it joins. None for none."""
    caller: tuple[str, str] = ("", "")
    """The tenant and the user whose share of memory that counts against."""


class ScheduledChunk(msgspec.Struct, array_like=True):
    """A request computes positions `start` to `end`, with logits for the last `num_logit_rows` of them."""

    request_id: int
    start: int
    end: int
    num_logit_rows: int
    samples: bool
    """Whether it reaches the request's last token. Rows of logits before that only score the prompt."""
    new_token_ids: list[int] = []
    """The known tokens that the slot does not have yet."""
    pending_row: int = -1
    """If not negative, the token at `start` is still pending: it is this row's sample in the step before."""
    draft_token_ids: list[int] = []
    """They follow the known tokens, and count towards `end` and `num_logit_rows`."""
    draft_sources: list[str] = []
    """The name of each draft's drafter."""
    table_changes: list[TableChanges] = []
    state: StateBlocks | None = None

    def add_drafts(self, token_ids: list[int]) -> None:
        self.draft_token_ids += token_ids
        self.end += len(token_ids)
        self.num_logit_rows += len(token_ids)


class StepDelta(msgspec.Struct, array_like=True):
    released_ids: list[int] = []
    """Requests that have finished or been preempted. Their slots are freed before any new one is opened."""
    new_requests: list[NewRequest] = []
    chunks: list[ScheduledChunk] = []
    needs_masks: bool = False
    """Whether a request that samples has a grammar."""
    last_token_ids: dict[int, list[int]] = {}
    """For those of the released that have finished, the tokens that their slots never got."""


GrammarMasks = dict[int, list[bytes | None]]
"""By request, a token bitmask for each row that it samples. None allows every token."""
