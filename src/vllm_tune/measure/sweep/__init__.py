"""Find a faster config by measuring real servers."""
