"""`strata-worker`: a kernel pool that servers reach over HTTP."""
