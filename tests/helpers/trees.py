"""Trees of drafts, for calling kernels without an engine."""

import torch

from hfaccel.kernels.drafts import nodes
from hfaccel.kernels.drafts.nodes import MAX_NODES, Trees


def random_trees(context_lens, sizes, draw, device, vocab_size=5):
    """Each node has any earlier one of its row for a parent. Siblings' tokens differ."""
    trees, first = Trees.empty(sum(sizes), torch.device("cpu")), 0
    records = trees.records.numpy()
    for context_len, size in zip(context_lens, sizes, strict=True):
        unused = [((), draw.randrange(vocab_size))]
        for node in range(first, first + size):
            path, token = unused.pop(draw.choice([-1, draw.randrange(len(unused))]))
            records[node, :MAX_NODES] = [*path, node] + [first] * (MAX_NODES - 1 - len(path))
            records[node, nodes.DEPTH] = len(path)
            records[node, nodes.SEQ_LEN] = context_len + len(path) + 1
            records[node, nodes.TOKEN] = token
            records[node, nodes.PREVIOUS] = records[path[-1], nodes.TOKEN] if path else 1
            records[node, nodes.CHANCE] = int(nodes.CERTAIN) // (1 + node - first)
            unused += [((*path, node), x) for x in draw.sample(range(vocab_size), 3)]
        first += size
    return trees.to(device)


def path_of(trees, node):
    return trees.paths[node, : trees.depths[node] + 1].tolist()
