"""The defences against a backend that raises, crashes or returns wrong values."""
