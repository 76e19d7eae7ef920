"""A real ComfyUI with small models of random weights, for the demo, the measuring scripts and the tests."""
