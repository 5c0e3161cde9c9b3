"""A model of time: what one step costs, and what vLLM's scheduler makes of a workload."""
