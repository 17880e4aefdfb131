"""Strata's own kernels: starting them, keeping spares, and giving them orders."""
