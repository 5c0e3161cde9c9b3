"""Divide one machine among several servers: GPUs, NUMA nodes, cores, memory and ports."""
