"""The indices with which the reference treats sequences of any lengths as one batch."""

import torch
from torch import Tensor

from hfaccel.kernels.runtime import ceil_div

CHUNK_SIZE = 64


class Packing:
    """Lays a pass's tokens out as rows for the convolution, and as chunks for the recurrence.

    The *rows* are each sequence's conv state followed by its tokens. Step i of the recurrence takes
    chunk i of every sequence that has one, longest sequence first. The chunks are in that order.
    """

    def __init__(self, cu_seqlens_q: Tensor, conv_size: int) -> None:
        def arange(count: int) -> Tensor:
            return torch.arange(count, device=cu_seqlens_q.device)

        starts = cu_seqlens_q[:-1]
        lengths = cu_seqlens_q.diff()
        seq_of_token = torch.repeat_interleave(lengths)
        first_rows = starts + arange(len(starts)) * conv_size
        self.token_rows = arange(len(seq_of_token)) + (seq_of_token + 1) * conv_size  # [tokens]
        self.old_state_rows = first_rows[:, None] + arange(conv_size)  # [sequences, conv_size]
        self.new_state_rows = self.old_state_rows + lengths[:, None]

        longest = int(lengths.max())
        num_steps = ceil_div(longest, CHUNK_SIZE)
        chunk_size = ceil_div(longest, num_steps)
        self.order = lengths.argsort(descending=True, stable=True)
        self.inverse_order = self.order.argsort()
        has_chunk = arange(num_steps)[:, None] * chunk_size < lengths[self.order]
        self.step_sizes: list[int] = has_chunk.sum(1).tolist()
        step, rank = has_chunk.nonzero().unbind(1)
        seq = self.order[rank, None]
        positions = step[:, None] * chunk_size + arange(chunk_size)
        # [chunks, chunk_size] A last chunk is padded with its own last token, not another's NaN.
        self.is_padding = positions >= lengths[seq]
        self.chunk_tokens = starts[seq] + positions.minimum(lengths[seq] - 1)
        # [tokens] Each token's chunk, and its place there.
        in_token_order = self.chunk_tokens[~self.is_padding].argsort()
        self.token_slots = (~self.is_padding).nonzero()[in_token_order].unbind(1)
