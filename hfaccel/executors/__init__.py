"""Ways to compute one step's forward pass, behind the `Executor` interface."""
