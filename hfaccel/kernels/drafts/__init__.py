"""Speculation on the device: drafting trees, accepting a path of each, and learning from all."""
