"""Read a server's log and metrics, and name its binding limit."""
