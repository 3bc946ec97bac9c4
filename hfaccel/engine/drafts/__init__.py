"""Speculation: guesses at the next tokens, which one pass verifies together."""
