"""Values that pass between Python cells and kernels that are not ours."""
