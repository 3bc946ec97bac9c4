"""Turns the user's modules, as they are now, into a `ModelSpec`, or raises `Unsupported`."""
