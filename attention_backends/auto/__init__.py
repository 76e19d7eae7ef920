"""Which backend is fastest for a call."""
