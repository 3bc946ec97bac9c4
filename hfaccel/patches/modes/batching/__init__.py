"""`generate_batch()` and transformers' continuous-batching manager, on hfaccel's scheduler."""
