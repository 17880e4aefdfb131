"""Decides which cells must run, and runs them."""
