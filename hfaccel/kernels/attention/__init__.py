"""Paged attention, RoPE and the KV write."""
