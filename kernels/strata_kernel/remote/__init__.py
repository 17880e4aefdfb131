"""The far end of a link: what runs beside kernels on a worker, or inside a gateway's kernel."""

PROTOCOL = 1
PACKAGES_VIEW = "@packages"  # Among the files that a cell read there: all that is installed.
