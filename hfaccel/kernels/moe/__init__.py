"""Mixture of experts: routing and the grouped GEMM."""
