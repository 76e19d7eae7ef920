"""What the attention kernels share: what they are compiled for, and the arithmetic of one tile."""
