"""Results on disk: blobs by content and the index of traces."""
