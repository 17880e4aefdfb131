"""The local copies of buckets that cells mount."""
