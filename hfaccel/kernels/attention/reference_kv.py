"""How the references read and write the paged KV cache, with PyTorch."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.forks import cached_property
from hfaccel.kernels.addresses import Vectors
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, AttentionMetadata
from hfaccel.kernels.drafts.nodes import Trees
from hfaccel.kernels.runtime import ceil_div

_FEW_BLOCKS = 64  # A reference may always gather so many, since more calls would cost time.
MAX_GATHERED_BYTES = 128 << 20  # At once, in a graph, which keeps that memory.

# Takes some tokens' places, their KV as `read_kv` gives it, and a mask [tokens, 1, 1, keys].
Attend = Callable[[Tensor | slice, Tensor, Tensor | None], Tensor]


class UniformBatch(NamedTuple):
    """The sequences of a pass that have equally many queries and the same range of keys."""

    tokens: Tensor  # [sequences, queries] Their queries' places among the packed tokens.
    pages: Tensor  # [sides, sequences, heads, blocks]
    keys: range  # The tokens of those pages that any of the queries sees.
    # [sequences, queries] Counted from the first of `keys`. None if the window hides none of them.
    window_starts: Tensor | None
    is_visible: Tensor | None = None  # [sequences, queries, keys] Set unless they are causal.


class DecodeBatch(NamedTuple):
    """Sequences with one query each, whose keys are padded to the longest."""

    tokens: Tensor | slice  # [sequences] Their queries' places.
    pages: Tensor  # These two are as in `UniformBatch`.
    keys: range
    mask: Tensor | None  # [sequences, 1, 1, keys] Which keys each query sees. None if all.


class ReferenceKV:
    """Reads and writes blocks with PyTorch, in one tensor. The host reads the lengths.

    Attention needs a copy of the KV in which each sequence has padding, and its own copy of shared
    blocks. So a pass is divided into batches that each gather no more blocks than exist.

    A *page* is one head's keys or values in one layer of a block.
    """

    def __init__(self, metadata: AttentionMetadata) -> None:
        storage = metadata.storage
        layout = metadata.layout
        assert storage is not None
        self.layout = layout
        self._block_size = storage.shape[-2]
        self._vectors = storage.view(-1, layout.head_dim)
        self._seq_lens = metadata.slots + 1
        self._window_starts = metadata.window_starts
        self._trees = metadata.trees
        self._lookaheads = metadata.lookaheads
        self._cu_seqlens_q = metadata.cu_seqlens_q
        self._table_starts = metadata.block_table_starts
        self._max_blocks = max(min(len(storage), len(metadata.block_table)), _FEW_BLOCKS)

        blocks = (metadata.block_table - storage.data_ptr()) // storage[0].nbytes
        heads = torch.arange(layout.num_sides * layout.num_kv_heads, device=storage.device)
        # [blocks, sides * heads] In the first layer.
        self._pages = blocks[:, None] * layout.num_layers * len(heads) + heads

        kv_index = metadata.slots
        written = self._pages[metadata.block_table_starts + kv_index // BLOCK_SIZE]
        self._slot_mapping = (written * self._block_size + kv_index[:, None] % BLOCK_SIZE).flatten()

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has one query."""
        return len(self._seq_lens) == len(self._cu_seqlens_q) - 1

    def write_kv(self, layer: int, *sides: Tensor) -> None:
        """Store each token's key and value, or its one side: [tokens, num_kv_heads, head_dim]."""
        stored = [self.layout.quantize(x, layer, side) for side, x in enumerate(sides)]
        self._from_layer(layer).index_copy_(
            0, self._slot_mapping, torch.cat(stored, 1).flatten(0, 1)
        )

    def read_kv(self, layer: int, batch: UniformBatch | DecodeBatch) -> Tensor:
        """Gather a batch's KV: [sides, sequences, num_kv_heads, tokens, head_dim]."""
        head_dim = self.layout.head_dim
        pages = self._from_layer(layer).view(-1, self._block_size * head_dim)
        stored = pages.index_select(0, batch.pages.flatten())
        stored = stored.view(*batch.pages.shape[:3], -1, head_dim)
        return self.layout.dequantize(stored.narrow(3, batch.keys.start, len(batch.keys)), layer)

    @cached_property
    def batches(self) -> list[UniformBatch]:
        """The sequences, divided so that each batch is attended in one call with no padding."""
        begins = self._cu_seqlens_q[:-1]
        windows = self._window_starts
        firsts = [0] * len(begins) if windows is None else windows[begins].tolist()
        seq_lens = self._seq_lens[self._cu_seqlens_q[1:] - 1].tolist()
        shapes = zip(self._cu_seqlens_q.diff().tolist(), firsts, seq_lens, strict=True)
        by_shape = defaultdict(list)
        batches = []
        for seq, shape in enumerate(shapes):
            by_shape[shape].append(seq)
        for (query_len, first, seq_len), members in by_shape.items():
            first_block, offset = divmod(first, BLOCK_SIZE)
            keys = range(offset, offset + seq_len - first)
            for some_begins in begins[members].split(self._most_sequences(keys.stop)):
                tokens = some_begins[:, None] + torch.arange(query_len, device=begins.device)
                pages = self._pages_from(self._table_starts[some_begins] + first_block, keys.stop)
                starts = None if windows is None else windows[tokens] - first
                starts = starts if starts is not None and starts.any() else None
                is_visible = self._is_visible(tokens, first, seq_len)
                batches.append(UniformBatch(tokens, pages, keys, starts, is_visible))
        return batches

    def _is_visible(self, tokens: Tensor, first: int, end: int) -> Tensor | None:
        if self._lookaheads is not None:
            kv_index = torch.arange(first, end, device=tokens.device)
            starts = 0 if self._window_starts is None else self._window_starts[tokens, None]
            ends = (self._seq_lens + self._lookaheads)[tokens, None]
            return (kv_index >= starts) & (kv_index < ends)
        if self._trees is None:
            return None
        trees = Trees(self._trees.records[tokens.flatten()])
        kv_index = torch.arange(first, end, device=tokens.device).minimum(
            trees.seq_lens[:, None] - 1
        )
        if self._window_starts is not None:
            kv_index = kv_index.maximum(self._window_starts[tokens].view(-1, 1))
        is_seen = torch.zeros_like(kv_index, dtype=torch.bool)
        return is_seen.scatter_(1, trees.slots(kv_index) - first, True).unflatten(0, tokens.shape)

    @cached_property
    def decode_batches(self) -> list[DecodeBatch]:
        """The sequences of a pass with one query each, in as few batches as memory allows."""
        table_starts = self._table_starts
        begins = self._window_starts
        ends = self._seq_lens
        if begins is not None:  # Count from the window's first block.
            skipped = begins // BLOCK_SIZE
            table_starts = table_starts + skipped
            begins = begins % BLOCK_SIZE
            ends = ends - skipped * BLOCK_SIZE
        batches = []
        for tokens, longest in self._by_length(ends):
            keys = range(0 if begins is None else int(begins[tokens].min()), longest)
            kv_index = torch.arange(keys.start, keys.stop, device=ends.device)
            mask = kv_index < ends[tokens, None]
            if begins is not None:
                mask &= kv_index >= begins[tokens, None]
            pages = self._pages_from(table_starts[tokens], longest)
            batches.append(
                DecodeBatch(tokens, pages, keys, None if mask.all() else mask[:, None, None])
            )
        return batches

    def attend_by_token(self, layer: int, attend: Attend) -> Tensor:
        """Join the results, [sequences, ...], of each of the `decode_batches`."""

        def attend_to(batch: DecodeBatch) -> Tensor:
            states = self.read_kv(layer, batch)
            output = attend(batch.tokens, states, batch.mask)
            # Masking does not stop NaN, and a masked key may be another row's.
            if batch.mask is not None and output.isnan().any():
                return attend(batch.tokens, states.masked_fill(~batch.mask.mT, 0), batch.mask)
            return output

        outputs = list(map(attend_to, self.decode_batches))
        if len(outputs) == 1:
            return outputs[0]
        joined = outputs[0].new_empty(len(self._seq_lens), *outputs[0].shape[1:])
        for batch, output in zip(self.decode_batches, outputs, strict=True):
            joined[batch.tokens] = output
        return joined

    def _by_length(self, lengths: Tensor) -> Iterator[tuple[Tensor | slice, int]]:
        """Yield each batch's sequences and the longest of their lengths. A lone one keeps order."""
        longest = int(lengths.max())
        if len(lengths) <= self._most_sequences(longest):
            yield slice(None), longest
            return
        order = lengths.argsort(descending=True)
        while len(order):
            longest = int(lengths[order[0]])
            batch, order = order.tensor_split([self._most_sequences(longest)])
            yield batch, longest

    def _most_sequences(self, num_tokens: int) -> int:
        """Count the sequences of this length that a batch has room for."""
        return max(self._max_blocks // ceil_div(num_tokens, BLOCK_SIZE), 1)

    def _pages_from(self, table_starts: Tensor, num_tokens: int) -> Tensor:
        """List the pages of so many tokens, from each of these places in the block table."""
        blocks = torch.arange(ceil_div(num_tokens, BLOCK_SIZE), device=table_starts.device)
        # A short sequence's list runs on into the next one's blocks, which are masked.
        index = (table_starts[:, None] + blocks).clamp(max=len(self._pages) - 1)
        by_side = self._pages[index].unflatten(2, (self.layout.num_sides, -1))
        return by_side.permute(2, 0, 3, 1).contiguous()

    def _from_layer(self, layer: int) -> Tensor:
        pages_per_layer = self.layout.num_sides * self.layout.num_kv_heads
        return self._vectors[layer * pages_per_layer * self._block_size :]


class AddressedKV:
    """Does as `ReferenceKV` does for a graph: by address, in fixed shapes, with no wait.

    Each token has `max_keys` keys. The masked ones repeat its own, since other slots may hold NaN.
    """

    is_decode = True  # A draft's tokens attend one by one too.

    def __init__(self, metadata: AttentionMetadata) -> None:
        self.layout = layout = metadata.layout
        self._vectors = vectors = Vectors(layout.head_dim, layout.stored_dtype, layout.device)
        seq_lens = metadata.seq_lens[:, None]
        is_live = seq_lens > 0
        newest = (seq_lens - 1).clamp(min=0)
        kv_index = torch.arange(metadata.max_keys, device=layout.device)
        if metadata.window_starts is not None:
            kv_index = kv_index + metadata.window_starts[:, None]
        self._mask = (kv_index <= newest)[:, None, None]

        def slots_of(kv_index: Tensor) -> Tensor:
            kv_index = kv_index if metadata.trees is None else metadata.trees.slots(kv_index)
            places = metadata.block_table_starts[:, None] + kv_index // BLOCK_SIZE
            addresses = metadata.block_table[places] + kv_index % BLOCK_SIZE * vectors.num_bytes
            return vectors.rows_of(addresses, is_live)

        # These are indices into `vectors`, in the first layer.
        self._slots = slots_of(torch.minimum(kv_index, newest))  # [tokens, keys]
        self._new_slots = slots_of(newest)  # [tokens, 1]
        page_step = vectors.steps_of(metadata.block_size * vectors.num_bytes, is_live)
        num_pages = layout.num_sides * layout.num_kv_heads
        self._pages = page_step * torch.arange(num_pages, device=layout.device)  # [tokens, pages]
        self._layer_step = page_step * num_pages
        self._tokens_at_once = max(
            MAX_GATHERED_BYTES // (metadata.max_keys * num_pages * vectors.num_bytes), 1
        )

    def write_kv(self, layer: int, *sides: Tensor) -> None:
        stored = [self.layout.quantize(x, layer, side) for side, x in enumerate(sides)]
        self._vectors.write(self._pages_of(layer) + self._new_slots, torch.cat(stored, 1))

    def attend_by_token(self, layer: int, attend: Attend) -> Tensor:
        layout = self.layout
        pages = self._pages_of(layer).unflatten(1, (layout.num_sides, -1)).transpose(0, 1)
        outputs = []
        for begin in range(0, len(self._slots), self._tokens_at_once):
            tokens = slice(begin, begin + self._tokens_at_once)
            stored = self._vectors.read(pages[:, tokens, :, None] + self._slots[tokens, None])
            outputs.append(attend(tokens, layout.dequantize(stored, layer), self._mask[tokens]))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _pages_of(self, layer: int) -> Tensor:
        return torch.add(self._pages, self._layer_step, alpha=layer)


_BY_PASS = weakref.WeakKeyDictionary[AttentionMetadata, ReferenceKV | AddressedKV]()


def reference_kv(metadata: AttentionMetadata) -> ReferenceKV | AddressedKV:
    """Return the pass's view of the cache, which all its layers share."""
    if (kv := _BY_PASS.get(metadata)) is None:
        kv = _BY_PASS[metadata] = (AddressedKV if metadata.max_keys else ReferenceKV)(metadata)
    return kv
