"""A table that is only looked up stays in the checkpoint's file, and each step reads its own tokens' rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu.packing import Stack
from tokenmill.backends.step import Step
from tokenmill.stored import Stored


@dataclass(frozen=True)
class MappedTable(Stack):
    """It has no native matrix, so only `lookup` can use it."""

    stored: Stored
    check_files: Callable[[], None]
    """Raises if the checkpoint is no longer the one that was loaded."""

    def rows_for(self, step: Step) -> NDArray[np.float32]:
        tokens = np.array([token for chunk in step for token in chunk.tokens[chunk.start : chunk.end]], np.intp)
        if ((tokens < 0) | (tokens >= self.stored.rows)).any():
            raise ValueError("a token is outside the vocabulary")
        # Before, to name the cause, and after, so that no row of another file is ever returned.
        self.check_files()
        rows = np.ascontiguousarray(self.stored.floats(tokens))
        self.check_files()
        return rows
