"""Reading and writing the notebooks that are one file. Nothing here touches the disk."""
