"""What `benchmarks.peers` and `benchmarks.wide` share."""
