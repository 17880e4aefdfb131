"""Mounts: the copy of a bucket on disk, and the variable by which a cell reaches a folder."""
