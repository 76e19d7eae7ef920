"""Measuring attention: model shapes, captures, the tuner's search and reports."""
