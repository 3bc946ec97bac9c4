"""Weight formats: converting, recognising and loading them."""
