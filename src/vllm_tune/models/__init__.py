"""From a model's config.json and checkpoint size to its shape."""
