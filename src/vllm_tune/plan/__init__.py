"""Facts, then policies, then rules: the one pipeline behind every command."""
