"""The `Cache` that transformers sees, and its padded columns."""
