"""What leaves a run: events for the browser, captures, and the workflow in an image."""
