"""What belongs to a patched model and outlives a call: its state, its traits and the watch."""
