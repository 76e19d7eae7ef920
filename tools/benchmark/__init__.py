"""Times backends on model shapes and captures, and reports."""
