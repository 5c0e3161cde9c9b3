"""Render a plan as files, and write all of them or none."""
