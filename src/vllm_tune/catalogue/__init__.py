"""Everything that a conversion can start from."""
