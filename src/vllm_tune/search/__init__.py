"""The knobs, and the choice among their values."""
