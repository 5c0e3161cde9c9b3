"""Read users' files within limits, however their editors saved them."""
