"""What the benchmark and the tuner share: workloads, and the child processes that compile, judge and time them."""
