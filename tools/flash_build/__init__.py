"""Builds flash-attention's wheels for an AMD card. Nothing here runs unless the user types `build-ck`."""
