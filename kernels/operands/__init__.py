"""Preparing Q, K and V: addressing, quantising, scaling and transposing."""
