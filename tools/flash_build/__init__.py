"""Builds Composable Kernel's attention for an AMD card. Nothing here runs unless the user types `build-ck`."""
