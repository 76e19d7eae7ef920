"""The doctor: gathers a snapshot of this machine, and names the faults in it or in a log."""
