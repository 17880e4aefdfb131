"""The Python that a notebook runs in: finding, making, changing and confining it."""
