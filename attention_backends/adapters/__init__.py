"""One file per backend, named as users name it. A file added here is listed everywhere."""
