"""Traces of past runs, whether they still hold and why not, and the store that keeps them."""
