"""One choice of one request, as the scheduler sees it."""

from dataclasses import dataclass, field

from tokenmill.scheduler.blocks import child_key
from tokenmill.sizing.limits import BLOCK_SIZE


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]
    """The prompt, then each token as it is drawn."""
    root_key: bytes | None = None
    """None keeps the sequence out of the prefix cache."""
    priority: int = 0
    next_logits: int = -1
    """The first position whose logits are still wanted: 0 to score the prompt, else its last token."""

    rank: tuple[int, int] = (0, 0)
    """Lower goes first."""
    computed: int = 0
    """Tokens whose KV is stored, or will be by the step that has been scheduled."""
    blocks: list[int] = field(default_factory=list)
    cached: int | None = None
    """Prompt tokens that the cache supplied at first admission; None until then."""
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.next_logits < 0:
            self.next_logits = len(self.tokens) - 1

    @property
    def owed(self) -> int:
        return len(self.tokens) - self.computed

    def key(self, index: int) -> bytes:
        """The key of a full block."""
        assert self.root_key is not None
        for block in range(len(self._keys), index + 1):
            parent = self._keys[-1] if self._keys else self.root_key
            self._keys.append(child_key(parent, self.tokens[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]))
        return self._keys[index]
