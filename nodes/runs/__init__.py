"""Follows a workflow as it runs, and keeps what the pack did in it for the page and for saved images."""
