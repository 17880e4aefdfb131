"""The Model Context Protocol, on its official SDK. Only `route` is imported at start-up."""
