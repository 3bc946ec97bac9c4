"""Shows on stderr what is being timed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from hfaccel.cli import printable


class Progress:
    """Counts steps: with a bar on a terminal, and elsewhere with one plain line for each."""

    def __init__(self, total: int) -> None:
        self.outcome = ""  # A step may set it. Its line then stays on a terminal too.
        self._total = total
        self._number = 0

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        self.outcome = ""
        self._number += 1
        title = printable(f"[{self._number}/{self._total}] timing {name}")
        console = Console(stderr=True)
        if sys.stderr.isatty() and console.is_interactive:
            with self._bar(title, console):
                yield
            if self.outcome:
                print(f"{title}: {self.outcome}", file=sys.stderr)
            return
        print(title, end="", file=sys.stderr, flush=True)
        try:
            yield
        finally:
            print(f": {self.outcome}" if self.outcome else "", file=sys.stderr)

    def _bar(self, title: str, console: Console) -> rich.progress.Progress:
        bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            console=console,
            transient=True,
            auto_refresh=False,  # Its thread would take the GIL from the call that is being timed.
            redirect_stdout=False,
        )
        bar.add_task(title, total=self._total, completed=self._number - 1)
        return bar
