"""Pure functions from facts to decisions."""
