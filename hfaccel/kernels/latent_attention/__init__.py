"""DeepSeek's multi-head latent attention, on a paged cache of the latent.

A token's *entry* in the cache is its normed latent, then its rotated RoPE key, which all heads
share. The *up-projection* turns a latent into each head's value and the rest of its key.

The *expanded* form applies the up-projection to every cached latent, and attends as usual. The
*absorbed* form applies it to the queries and the outputs instead, and attends to the entries
themselves, which costs less when the queries are few.

Each function here takes the same operands, writes the new tokens' entries, and returns
[tokens, heads * value_dim]:

    query          [tokens, heads * (nope_dim + rope_dim)], in the cache's dtype
    compressed_kv  [tokens, latent_dim + rope_dim], likewise
    cos_sin        [tokens, 2, rope_dim / 2]: each pair's cosine, then its sine

Only their last dimensions have to be contiguous.
"""
