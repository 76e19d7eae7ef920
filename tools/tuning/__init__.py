"""The search for the fastest correct tiles and backends on one GPU."""
