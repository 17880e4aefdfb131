"""Jupyter kernels that are not the notebook's own: installed ones, and ones already running."""
