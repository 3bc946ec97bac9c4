"""Runs sequences: scheduling, prefill, decode steps, CUDA graphs and sampling.

It sees no padding and no model family.
"""
