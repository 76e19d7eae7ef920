"""What the nodes put on a model, so that its attention reaches the backends."""
