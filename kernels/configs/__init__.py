"""Tiles and precisions, and the config of each GPU family. Needs no torch and no Triton."""
