"""The portable attention kernel, which every GPU runs, with a mainloop for each vendor and for tile sums."""
