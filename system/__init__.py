"""This machine: its GPU, its toolchain and what we store on it."""
