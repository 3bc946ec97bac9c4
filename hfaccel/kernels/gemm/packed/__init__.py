"""Products with weights in other libraries' packed layouts, which are read in place."""
