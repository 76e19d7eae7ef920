"""What sparse attention has to know of a run: its steps, its prompt and its tiles."""
