"""Matrix products, for plain and quantised weights."""
