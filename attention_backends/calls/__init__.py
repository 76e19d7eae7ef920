"""What is done to a call on its way to a backend: checked, converted, cut up, grouped and timed."""
