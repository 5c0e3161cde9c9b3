"""One canonical form of vLLM's flags and variables, and their spellings."""
