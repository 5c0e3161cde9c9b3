"""What bash would do with a script, worked out without running any of it."""
