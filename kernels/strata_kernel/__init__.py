"""All that runs inside a kernel. It imports nothing from strata and works on Python 3.10+."""
