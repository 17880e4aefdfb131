"""Import and export: Jupyter notebooks, percent scripts, documents and snapshots."""
