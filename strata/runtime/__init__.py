"""Environments, kernels and the runner."""
