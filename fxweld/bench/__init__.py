"""The benchmarks of `fxweld bench`. Peers always run interleaved, in one process."""
