"""Runs `Weights`: the decoder, prefill, graphs, sampling and the decode loop."""
