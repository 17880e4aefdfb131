"""Following a notebook's files as other programs change them."""
