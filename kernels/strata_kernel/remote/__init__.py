"""The remote end of a connection: what runs on a worker, or inside a gateway's kernel."""

PROTOCOL = 1
PACKAGES_VIEW = "@packages"  # A pseudo-file that stands for all packages on the remote machine.
