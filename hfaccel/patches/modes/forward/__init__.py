"""Plain calls of a model that need no gradient, with `forward=True`."""
