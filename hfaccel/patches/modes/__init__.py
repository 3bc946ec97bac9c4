"""The ways to generate: sampling, beam search, images and `generate_batch`."""
