"""Find configs in a repository, check them, and apply the certain repairs."""
