"""The random numbers that stock would draw for any row at any step, in any order.

Stock draws [rows, vocab_size] exponential numbers at every step. A call *borrows* the default
generator: it remembers the state, and parks the generator far away, so that another thread cannot
draw the same numbers. At the end, unless one did draw, it leaves it where stock would have.
"""

import functools
import zlib
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.graph_capture import CAPTURE_LOCK
from hfaccel.kernels import runtime
from hfaccel.kernels.runtime import launching_on, upload
from hfaccel.kernels.sampling.noise import DrawLayout, draw_layout, philox_noise

ROWS_PER_DRAW = 32
MIN_SKIPPED_NUMBERS = 1 << 24  # torch draws fewer in the time that choosing the rows takes.
_PARKING_DISTANCE = 1 << 44


class Noise(Protocol):
    def draw(self, steps: np.ndarray, rows: np.ndarray, vocab_size: int) -> Tensor:
        """Return fp32 noise, [pairs, vocab_size], for each pair of a step and a row."""


class FreshNoise:
    """New numbers at every draw, for requests that have no batch of stock's to agree with."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)

    def draw(self, steps: np.ndarray, rows: np.ndarray, vocab_size: int) -> Tensor:
        return _exponential(self._generator, len(rows), vocab_size)


class PhiloxNoise:
    """Computes each number from its place in the generator's stream."""

    def __init__(self, device: torch.device, num_rows: int) -> None:
        self._device, self._num_rows = device, num_rows
        self._generator = generator = torch.cuda.default_generators[device.index]
        self._layout: DrawLayout | None = None
        with CAPTURE_LOCK:
            self._seed, self._offset = generator.initial_seed(), generator.get_offset()
            generator.set_offset(self._offset + _PARKING_DISTANCE)

    def draw(self, steps: np.ndarray, rows: np.ndarray, vocab_size: int) -> Tensor:
        if self._layout is None:
            self._layout = draw_layout(self._num_rows, vocab_size, _max_threads(self._device))
        offsets = self._offset + steps * self._layout.stride
        with launching_on(self._device):
            return philox_noise(self._layout, self._seed, offsets, rows, self._device)

    def give_back(self, num_steps: int) -> None:
        generator, parked = self._generator, (self._seed, self._offset + _PARKING_DISTANCE)
        with CAPTURE_LOCK:
            if (generator.initial_seed(), generator.get_offset()) == parked:
                stride = self._layout.stride if self._layout else 0
                generator.set_offset(self._offset + num_steps * stride)


class RedrawnNoise:
    """Draws again from saved states of the generator. It is slower, and works anywhere."""

    def __init__(self, device: torch.device, num_rows: int) -> None:
        self._device, self._num_rows, self._vocab_size = device, num_rows, 0
        self._generator = torch.Generator(device)
        self._rows_per_draw = ROWS_PER_DRAW if _draws_in_order(device) else num_rows
        # By step, the row after those last drawn, and the state there. Waves go on from that.
        self._cursors: dict[int, tuple[int, Tensor]] = {}
        with CAPTURE_LOCK:
            self._starts = [_default_state(device)]  # Of each step.
            self._generator.manual_seed(zlib.crc32(self._starts[0].numpy().tobytes()))
            self._parked = self._generator.get_state()
            _set_default_state(device, self._parked)

    def draw(self, steps: np.ndarray, rows: np.ndarray, vocab_size: int) -> Tensor:
        self._vocab_size = vocab_size
        noise = torch.empty(len(rows), vocab_size, dtype=torch.float32, device=self._device)
        for step in np.unique(steps).tolist():
            self._start_of(step)
            (places,) = (steps == step).nonzero()
            wanted = rows[places]
            row, end = self._seek(step, int(wanted.min())), int(wanted.max()) + 1
            while row < end:
                drawn = self._draw_from(step, row, end)
                (inside,) = ((wanted >= row) & (wanted < row + len(drawn))).nonzero()
                target, source = upload(np.stack([places, wanted - row])[:, inside], self._device)
                noise[target] = drawn[source]
                row += len(drawn)
        return noise

    def give_back(self, num_steps: int) -> None:
        final = self._start_of(num_steps)
        with CAPTURE_LOCK:
            if torch.equal(_default_state(self._device), self._parked):
                _set_default_state(self._device, final)

    def _start_of(self, step: int) -> Tensor:
        while (last := len(self._starts) - 1) < step:
            self._draw_from(last, self._seek(last, self._num_rows), self._num_rows)
        return self._starts[step]

    def _seek(self, step: int, first_wanted: int) -> int:
        """Put the generator at some row of the step, no later than this one. Returns that row."""
        row, state = self._cursors.get(step, (0, self._starts[step]))
        row, state = (row, state) if row <= first_wanted else (0, self._starts[step])
        self._generator.set_state(state)
        return row

    def _draw_from(self, step: int, row: int, end: int) -> Tensor:
        """Draw the next few rows, and remember where that leaves the generator."""
        is_whole = self._rows_per_draw >= self._num_rows
        count = self._num_rows if is_whole else min(self._rows_per_draw, end - row)
        drawn = _exponential(self._generator, count, self._vocab_size)
        self._cursors[step] = (row + count, state := self._generator.get_state())
        if row + count == self._num_rows:
            del self._cursors[step]
            self._starts += [state] * (len(self._starts) == step + 1)
        return drawn


StockNoise = PhiloxNoise | RedrawnNoise


def borrow_generator(device: torch.device, num_rows: int) -> StockNoise:
    """Begin a call of so many rows. `give_back` has to follow, with the steps that it made."""
    return (PhiloxNoise if _philox_matches(device) else RedrawnNoise)(device, num_rows)


def fill_noise(noise: Tensor, is_wanted: np.ndarray) -> Tensor:
    """Make stock's draw for one step, [rows, vocab_size]. Rows that are not wanted may be left out.

    The kernel takes one number from each Philox round, where torch takes four. So it pays only if
    less than a quarter of the rows are wanted.
    """
    (num_rows, vocab_size), device = noise.shape, noise.device
    num_wanted = np.count_nonzero(is_wanted)
    pays = (num_rows - 4 * num_wanted) * vocab_size >= MIN_SKIPPED_NUMBERS
    if not (pays and noise.dtype == torch.float32 and _philox_matches(device)):
        with CAPTURE_LOCK:
            return noise.exponential_()
    layout = draw_layout(num_rows, vocab_size, _max_threads(device))
    generator = torch.cuda.default_generators[device.index]
    with CAPTURE_LOCK:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + layout.stride)
    with launching_on(device):
        offsets = np.full(num_wanted, offset)
        return philox_noise(layout, seed, offsets, is_wanted.nonzero()[0], device, noise)


def _exponential(generator: torch.Generator, *shape: int) -> Tensor:
    empty = torch.empty(shape, dtype=torch.float32, device=generator.device)
    with CAPTURE_LOCK:
        return empty.exponential_(generator=generator)


@functools.cache
def _philox_matches(device: torch.device) -> bool:
    """Compare the kernel with a draw that is large enough for a thread to make several rounds."""
    if device.type != "cuda" or not runtime.triton_runs_on(device):
        return False
    seed, shape = 2**63 + 5, (48, 30_011)
    generator, layout = torch.Generator(device), draw_layout(*shape, _max_threads(device))
    _exponential(generator.manual_seed(seed), *shape)
    expected = _exponential(generator, *shape)
    with launching_on(device):
        own = philox_noise(layout, seed, np.full(48, layout.stride), np.arange(48), device)
    return generator.get_offset() == 2 * layout.stride and torch.equal(own, expected)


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
