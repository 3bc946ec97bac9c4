"""Lets PyTorch follow addresses, so that a graph of the references works on any memory.

It indexes a view of the whole address space, whose rows overlap and begin at every word. Only the
rows that are indexed are ever touched. As in a kernel, a wrong address is not noticed.
"""

import math

import torch
from torch import Tensor

_FIRST_ADDRESS = 256  # torch takes a null pointer for no memory.
_NUM_ADDRESSES = 1 << 48
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def can_write_on(device: torch.device) -> bool:
    """On a GPU, torch's deterministic `index_put_` would first copy the whole view."""
    is_free = device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
    return device.type == "cpu" or is_free


class Vectors:
    """Reads and writes vectors of one size, each at its own address.

    Addresses are int64, and are aligned as those of neighbouring vectors in a tensor would be.
    """

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.num_bytes = size * dtype.itemsize
        self._dtype = dtype
        self._spare = torch.zeros(size, dtype=dtype, device=device)
        self._word = word = _WORDS[math.gcd(self.num_bytes, 8)]  # Wider ones are copied faster.
        memory = torch._C._construct_storage_from_data_pointer(
            _FIRST_ADDRESS, self._spare.device, _NUM_ADDRESSES + self.num_bytes
        )
        shape = (_NUM_ADDRESSES // word.itemsize, self.num_bytes // word.itemsize)
        self._rows = torch.empty(0, dtype=word, device=device).set_(memory, 0, shape, (1, 1))

    def rows_of(self, addresses: Tensor, is_live: Tensor) -> Tensor:
        """Turn addresses into an index. Those that are not live get a spare vector's."""
        addresses = torch.where(is_live, addresses, self._spare.data_ptr())
        return (addresses - _FIRST_ADDRESS) // self._word.itemsize

    def steps_of(self, num_bytes: Tensor | int, is_live: Tensor) -> Tensor:
        """Return what to add to an index to move it on by so many bytes, where it is live."""
        return is_live * (num_bytes // self._word.itemsize)

    def read(self, index: Tensor) -> Tensor:
        """Return [*index.shape, size]."""
        return self._rows[index.contiguous()].view(self._dtype)

    def write(self, index: Tensor, vectors: Tensor) -> None:
        self._rows[index] = vectors.contiguous().view(self._word)
