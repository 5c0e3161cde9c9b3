"""A pure model of vLLM: real defaults, weights, KV layout and memory budget."""
