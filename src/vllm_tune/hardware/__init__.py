"""Facts about the machine that will serve."""
