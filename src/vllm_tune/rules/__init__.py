"""Pure functions from settings and facts to findings."""
