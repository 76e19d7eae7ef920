"""The portable attention kernel, which every GPU runs, with a hot loop for each vendor and for tile sums."""
