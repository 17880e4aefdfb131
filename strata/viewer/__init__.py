"""The terminal viewer: a client of a running server, drawn with Textual."""
