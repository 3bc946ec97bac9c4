"""Plain beam search, with its bookkeeping on the host."""
