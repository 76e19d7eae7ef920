"""One file per other host. Each imports its host, so import only the one that you use."""
