"""The local copies of mounted buckets, and the process that keeps them in sync."""
