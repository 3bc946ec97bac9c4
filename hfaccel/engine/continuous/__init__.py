"""Continuous batching: rows join, advance and leave by themselves, within a budget of KV."""
