"""The random numbers that stock would draw for any row at any step, in any order.

Stock draws [rows, vocab_size] exponential numbers at every step. A call *takes* a step from the
default generator when some row first needs it: it notes the state, and moves the generator on as
stock's draw does. So other threads' draws and seeds fall between steps, as they do on stock. Drafts
and passes that run ahead may take steps that the call never makes, and it gives those back.
"""

import functools
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hfaccel.forks import delay_forks
from hfaccel.kernels import runtime
from hfaccel.kernels.runtime import launching_on, upload
from hfaccel.kernels.sampling.noise import DrawLayout, draw_layout, philox_noise

ROWS_PER_DRAW = 32
MIN_SKIPPED_NUMBERS = 1 << 24  # torch draws fewer in the time that choosing the rows takes.
# A draw holds its generator's mutex, which a forked child would find locked for good.
DRAW_LOCK = delay_forks(threading.Lock())


class Noise(Protocol):
    def draw(self, steps: np.ndarray, rows: np.ndarray, vocab_size: int) -> Tensor:
        """Return fp32 noise, [pairs, vocab_size], for each pair of a step and a row."""


class SeededNoise:
    """For requests with no batch of stock's to agree with. Each row has a stream of its own."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device = device
        self._seed = int(seed) % 2**63

    def draw(self, steps: np.ndarray, rows: np.ndarray, vocab_size: int) -> Tensor:
        device = self._device
        draws = (rows << 24) + steps
        if device.type == "cuda" and runtime.triton_runs_on(device):
            layout = draw_layout(1, vocab_size, _max_threads(device))
            with launching_on(device):
                return philox_noise(layout, self._seed, draws * layout.stride, 0 * rows, device)
        generator = torch.Generator(device)
        entropies = (np.random.SeedSequence([self._seed, draw]) for draw in draws.tolist())
        seeds = (int(x.generate_state(1)[0]) for x in entropies)
        return torch.stack([_exponential(generator.manual_seed(x), vocab_size) for x in seeds])


class PhiloxNoise:
    """Computes each number from its place in the generator's stream."""

    def __init__(self, device: torch.device, num_rows: int) -> None:
        self._device = device
        self._num_rows = num_rows
        self._generator = torch.cuda.default_generators[device.index]
        self._layout: DrawLayout | None = None
        self._starts: list[tuple[int, int]] = []  # The seed and the offset of each step.

    def draw(self, steps: np.ndarray, rows: np.ndarray, vocab_size: int) -> Tensor:
        if self._layout is None:
            self._layout = _layout(self._device, self._num_rows, vocab_size)
        if 2 * len(rows) >= self._num_rows and (steps == len(self._starts)).all():
            return self._take_whole_step(rows, vocab_size)
        self._take_steps(int(steps.max()) + 1, self._layout)
        seeds, offsets = zip(*(self._starts[step] for step in steps.tolist()), strict=True)
        if len(set(seeds)) > 1:  # Somebody has seeded the generator during the call.
            pairs = zip(steps[:, None], rows[:, None], strict=True)
            return torch.cat([self.draw(step, row, vocab_size) for step, row in pairs])
        with launching_on(self._device):
            return philox_noise(self._layout, seeds[0], np.array(offsets), rows, self._device)

    def give_back(self, num_steps: int) -> None:
        if self._layout is None:
            return
        self._take_steps(num_steps, self._layout)
        generator = self._generator
        with DRAW_LOCK:
            for seed, offset in reversed(self._starts[num_steps:]):
                end = (seed, offset + self._layout.stride)
                if (generator.initial_seed(), generator.get_offset()) != end:
                    break
                generator.set_offset(offset)

    def _take_whole_step(self, rows: np.ndarray, vocab_size: int) -> Tensor:
        """Make stock's own draw, which takes four numbers from each Philox round, and not one."""
        noise = torch.empty(self._num_rows, vocab_size, dtype=torch.float32, device=self._device)
        with DRAW_LOCK:
            self._starts.append((self._generator.initial_seed(), self._generator.get_offset()))
            noise.exponential_()
        is_whole = np.array_equal(rows, np.arange(self._num_rows))
        return noise if is_whole else noise[upload(rows, self._device)]

    def _take_steps(self, num_steps: int, layout: DrawLayout) -> None:
        while len(self._starts) < num_steps:
            self._starts.append(_skip_draw(self._generator, layout))


class RedrawnNoise:
    """Draws again from saved states of the generator. It is slower, and works anywhere."""

    def __init__(self, device: torch.device, num_rows: int) -> None:
        self._device = device
        self._num_rows = num_rows
        self._vocab_size = 0
        self._generator = torch.Generator(device)
        self._can_split = _draws_in_order(device)
        self._starts: list[Tensor] = []  # The state before each step.
        # By step, the row after those last drawn, and the state there. Waves go on from that.
        self._cursors: dict[int, tuple[int, Tensor]] = {}

    def draw(self, steps: np.ndarray, rows: np.ndarray, vocab_size: int) -> Tensor:
        self._vocab_size = vocab_size
        noise = torch.empty(len(rows), vocab_size, dtype=torch.float32, device=self._device)
        with DRAW_LOCK:
            for step in np.unique(steps).tolist():
                self._take_steps(step)
                (places,) = (steps == step).nonzero()
                wanted = rows[places]
                first = int(wanted.min())
                end = int(wanted.max()) + 1 if self._can_split else self._num_rows
                is_new = step == len(self._starts)
                for row, drawn in self._take(end) if is_new else self._redraw(step, first, end):
                    (inside,) = ((wanted >= row) & (wanted < row + len(drawn))).nonzero()
                    pairs = np.stack([places, wanted - row])[:, inside]
                    target, source = upload(pairs, self._device)
                    noise[target] = drawn[source]
        return noise

    def give_back(self, num_steps: int) -> None:
        with DRAW_LOCK:
            self._take_steps(num_steps)
            for start in reversed(self._starts[num_steps:]):
                self._generator.set_state(start)
                self._skip(self._generator, 0)
                if not torch.equal(_default_state(self._device), self._generator.get_state()):
                    break
                _set_default_state(self._device, start)

    def _take_steps(self, num_steps: int) -> None:
        while len(self._starts) < num_steps:
            self._starts.append(_default_state(self._device))
            self._skip(None, 0)

    def _take(self, end: int) -> Iterator[tuple[int, Tensor]]:
        """Take the next step from the default generator, and yield its rows before `end`."""
        self._starts.append(_default_state(self._device))
        yield from self._parts(None, 0, end)
        if end < self._num_rows:
            self._cursors[len(self._starts) - 1] = (end, _default_state(self._device))
            self._skip(None, end)

    def _redraw(self, step: int, first: int, end: int) -> Iterator[tuple[int, Tensor]]:
        """Yield an earlier step's rows before `end`, from some row no later than `first`."""
        row, state = self._cursors.pop(step, (0, self._starts[step]))
        if row > first:
            row = 0
            state = self._starts[step]
        self._generator.set_state(state)
        yield from self._parts(self._generator, row, end)
        if end < self._num_rows:
            self._cursors[step] = (end, self._generator.get_state())

    def _skip(self, generator: torch.Generator | None, row: int) -> None:
        """Move a generator from this row of a step to the step's end."""
        for _ in self._parts(generator, row, self._num_rows):
            pass

    def _parts(
        self, generator: torch.Generator | None, row: int, end: int
    ) -> Iterator[tuple[int, Tensor]]:
        """Draw a few rows at a time, with each part's first row. None is torch's generator."""
        size = ROWS_PER_DRAW if self._can_split else self._num_rows
        for first in range(row, end, size):
            shape = (min(size, end - first), self._vocab_size)
            empty = torch.empty(shape, dtype=torch.float32, device=self._device)
            yield first, empty.exponential_(generator=generator)


StockNoise = PhiloxNoise | RedrawnNoise


def borrow_generator(device: torch.device, num_rows: int) -> StockNoise:
    """Begin a call of so many rows. `give_back` has to follow, with the steps that it made.

    A spare step stays taken if somebody has drawn after it, or their numbers would come again.
    """
    return (PhiloxNoise if _philox_matches(device) else RedrawnNoise)(device, num_rows)


def fill_noise(noise: Tensor, is_wanted: np.ndarray) -> Tensor:
    """Make stock's draw for one step, [rows, vocab_size]. Rows that are not wanted may be left out.

    The kernel takes one number from each Philox round, where torch takes four. So it pays only if
    less than a quarter of the rows are wanted.
    """
    num_rows, vocab_size = noise.shape
    device = noise.device
    num_wanted = np.count_nonzero(is_wanted)
    pays = (num_rows - 4 * num_wanted) * vocab_size >= MIN_SKIPPED_NUMBERS
    if not (pays and noise.dtype == torch.float32 and _philox_matches(device)):
        with DRAW_LOCK:
            return noise.exponential_()
    layout = _layout(device, num_rows, vocab_size)
    seed, offset = _skip_draw(torch.cuda.default_generators[device.index], layout)
    with launching_on(device):
        offsets = np.full(num_wanted, offset)
        return philox_noise(layout, seed, offsets, is_wanted.nonzero()[0], device, noise)


def undo_draw(start: Tensor, noise: Tensor) -> None:
    """Put the CPU's generator back to `start`, if it has drawn nothing since but this noise."""
    generator = torch.Generator()
    generator.set_state(start)
    with DRAW_LOCK:
        torch.empty_like(noise).exponential_(generator=generator)
        if torch.equal(torch.get_rng_state(), generator.get_state()):
            torch.set_rng_state(start)


def _skip_draw(generator: torch.Generator, layout: DrawLayout) -> tuple[int, int]:
    """Move a CUDA generator past one draw. Returns that draw's seed and offset."""
    with DRAW_LOCK:
        offset = generator.get_offset()
        generator.set_offset(offset + layout.stride)
        return generator.initial_seed(), offset


def _exponential(generator: torch.Generator, *shape: int) -> Tensor:
    empty = torch.empty(shape, dtype=torch.float32, device=generator.device)
    with DRAW_LOCK:
        return empty.exponential_(generator=generator)


def _philox_matches(device: torch.device) -> bool:
    has_kernel = device.type == "cuda" and runtime.triton_runs_on(device)
    return has_kernel and _resolves_small(device) is not None


def _layout(device: torch.device, num_rows: int, vocab_size: int) -> DrawLayout:
    return draw_layout(num_rows, vocab_size, _max_threads(device), bool(_resolves_small(device)))


@functools.cache
def _resolves_small(device: torch.device) -> bool | None:
    """Find which of the kernel's formulas is this torch's. None if neither is.

    The draw is large enough for a thread to make several rounds.
    """
    seed = 2**63 + 5
    shape = (48, 30_011)
    generator = torch.Generator(device)
    _exponential(generator.manual_seed(seed), *shape)
    expected = _exponential(generator, *shape)
    for resolves_small in (False, True):
        layout = draw_layout(*shape, _max_threads(device), resolves_small)
        with launching_on(device):
            own = philox_noise(layout, seed, np.full(48, layout.stride), np.arange(48), device)
        if generator.get_offset() == 2 * layout.stride and torch.equal(own, expected):
            return resolves_small
    return None


@functools.cache
def _draws_in_order(device: torch.device) -> bool:
    """Whether drawing a tensor in parts gives the same numbers as drawing it whole."""
    whole, parts = (torch.Generator(device).manual_seed(0) for _ in range(2))
    joined = torch.cat([_exponential(parts, size) for size in (3, 40_001, 17)])
    is_same = torch.equal(joined, _exponential(whole, len(joined)))
    return is_same and torch.equal(whole.get_state(), parts.get_state())


@functools.cache
def _max_threads(device: torch.device) -> int:
    gpu: Any = torch.cuda.get_device_properties(device)
    return gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // 256 * 256)


def _default_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_default_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        return torch.set_rng_state(state)
    torch.get_device_module(device).set_rng_state(state, device)
