"""The Tornado server: REST, WebSocket and authentication."""
