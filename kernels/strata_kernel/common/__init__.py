"""What the server and the kernel must agree on. Light to import, and free of IPython."""
