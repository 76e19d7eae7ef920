"""The routes that the frontend calls."""
