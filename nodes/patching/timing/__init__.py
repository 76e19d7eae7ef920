"""What attention took in a run, and what ComfyUI's own would have taken."""
