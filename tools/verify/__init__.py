"""The compile check, for a GPU that need not be present."""
