"""Where cells run: local Python kernels, other Jupyter kernels, workers and gateways."""
