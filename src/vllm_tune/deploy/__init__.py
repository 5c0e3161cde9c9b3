"""A plan's processes, as the files that start them."""
