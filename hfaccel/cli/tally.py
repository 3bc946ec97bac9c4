"""Counts the calls of a program and of its worker processes, for `hfaccel run`'s summary."""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from hfaccel.cli import printable

ACCELERATED = ""  # Counted in place of a reason for falling back.
SLOW = "no CUDA graphs: "  # Before the cause, for a call that hfaccel ran without them on a GPU.
MAX_REASONS = 5
MIN_PLAIN_SECONDS = 5  # In plain calls, and a quarter of the run, for the summary to mention them.


class Tally:
    """One process's counts.

    Servers and pools end their workers by a signal. So a worker saves its counts after each call,
    in a folder that the first process makes, reads and removes.
    """

    def __init__(self, folder: str | None = None, is_wanted: bool = True) -> None:
        """Only a worker is given a `folder`."""
        self.is_wanted = is_wanted
        self._folder = folder
        self._begin(is_worker=folder is not None)
        self._started = time.perf_counter()
        self._plain_seconds = 0.0

    def _begin(self, is_worker: bool) -> None:
        self._counts = Counter[str]()
        self._lock = threading.RLock()
        self._file_name = f"{uuid.uuid4().hex}.json" if is_worker else None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Tally, (self.share(),)

    def share(self) -> str:
        """Return the workers' folder. It is "" if none can be made, and they go uncounted."""
        with self._lock, suppress(OSError):
            if self._folder is None:
                self._folder = tempfile.mkdtemp(prefix="hfaccel-run-")
        return self._folder or ""

    def follow_forks(self) -> None:
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self.share, after_in_child=lambda: self._begin(True))

    def add(self, reason: str) -> None:
        with self._lock, suppress(OSError):  # A worker may outlive the folder.
            self._counts[reason] += 1
            if self._folder and self._file_name:
                file = Path(self._folder, self._file_name)
                file.with_suffix(".new").write_text(json.dumps(self._counts))
                file.with_suffix(".new").replace(file)

    def add_plain_time(self, seconds: float) -> None:
        """Count time in calls that `--forward` would take. Only the first process's is shown."""
        self._plain_seconds += seconds

    def finish(self) -> None:
        """In the first process, print the summary of all of them."""
        if self._file_name:
            return
        counts = self._counts.copy()
        if self._folder:
            for file in Path(self._folder).glob("*.json"):
                counts.update(json.loads(file.read_bytes()))
            shutil.rmtree(self._folder, ignore_errors=True)
        # The program may have closed either stream.
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        with suppress(OSError, ValueError):
            if self.is_wanted and sys.__stderr__:
                sys.__stderr__.write(printable(summary(counts)) + "\n" + self._advice())

    def _advice(self) -> str:
        seconds = self._plain_seconds
        if seconds < max(MIN_PLAIN_SECONDS, (time.perf_counter() - self._started) / 4):
            return ""
        return f"  {seconds:.0f} s went to plain calls, such as scoring; add --forward\n"


def outcome_of(report: Any) -> str:
    """Return what a call with this report is counted under."""
    if not report.accelerated:
        return str(report.reason)
    return SLOW + report.graph_obstacle if report.graph_obstacle else ACCELERATED


def summary(counts: Counter[str]) -> str:
    reasons = Counter({reason: count for reason, count in counts.items() if reason != ACCELERATED})
    num_slow = sum(count for reason, count in reasons.items() if reason.startswith(SLOW))
    slow = f" {num_slow} slow without CUDA graphs," if num_slow else ""
    first = (
        f"hfaccel: {_calls(counts[ACCELERATED])} accelerated,{slow}"
        f" {reasons.total() - num_slow} fell back"
    )
    if not counts:
        return f"{first} (no model finished generating in this process or its workers)"
    ranked = reasons.most_common()
    lines = [f"  {_calls(count)}: {reason}" for reason, count in ranked[:MAX_REASONS]]
    if others := sum(count for _, count in ranked[MAX_REASONS:]):
        lines.append(f"  {_calls(others)}: other reasons")
    return "\n".join([first, *lines])


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count} calls"
