"""The benchmark behind `pagefill bench`: workloads, their inputs, fair timing and the peers."""
