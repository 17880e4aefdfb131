"""Cells on other machines: a `strata-worker`, or any server of the Jupyter kernels API."""
