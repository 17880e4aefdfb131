"""The document: a notebook's files, their models, and the protocol's vocabulary."""
