"""The block-table KV cache."""
