"""GEMV and skinny GEMM, for plain and quantised weights."""
