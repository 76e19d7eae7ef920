"""The benchmark node's run on a model."""
