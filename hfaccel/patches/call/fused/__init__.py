"""A call on the fused executor, which stands in for the model's forward."""
