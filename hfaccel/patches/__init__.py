"""Everything that knows transformers' models and its generate()."""
