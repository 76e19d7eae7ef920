"""Masks: sorting their tiles ahead of attention, and reading them in a kernel."""
