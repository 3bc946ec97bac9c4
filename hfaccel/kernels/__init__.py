"""Triton kernels, each beside its PyTorch reference. Nothing here knows of transformers."""
