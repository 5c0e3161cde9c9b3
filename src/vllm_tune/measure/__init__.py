"""What real servers show: logs, metrics and benchmark runs."""
