"""A small typed client for a running server."""
