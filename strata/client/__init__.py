"""A small typed client for a running server."""

from strata.client.errors import ServerError
from strata.client.rest import Client, RemoteSession
from strata.client.socket import Frame, Socket

__all__ = ["Client", "Frame", "RemoteSession", "ServerError", "Socket"]
