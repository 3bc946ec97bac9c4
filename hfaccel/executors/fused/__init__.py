"""The fused executor: one decoder whose kernels read the model's weights in place."""
