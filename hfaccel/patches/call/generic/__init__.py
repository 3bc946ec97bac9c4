"""The seam for the generic executor, which leaves the model its own inputs and cache."""
