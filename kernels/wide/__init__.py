"""Attention for heads too wide for one program's registers, such as a VAE's."""
