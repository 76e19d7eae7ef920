"""Patching a model, a VAE or a text encoder for a whole run, and reporting on it."""
