"""Configs for vLLM that start the first time, run fast and explain themselves."""

__version__ = "0.1.0"
