"""A progress bar on standard error, drawn only on a terminal or in a notebook."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar(label: str, total: int | None = None, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much is done: a count out of `total`, or else a share of 1."""
    console = Console(stderr=True)
    if not shown or not (console.is_terminal or console.is_jupyter):
        yield lambda _: None
        return
    columns = [
        *Progress.get_default_columns(),
        *([MofNCompleteColumn(), TimeElapsedColumn()] if total else []),
    ]
    with Progress(*columns, console=console, transient=not total, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total or 1)
        yield lambda done: bar.update(task, completed=done)
