"""Find each `vllm serve` in a user's file, whatever its format, and edit it where it stands."""
