"""A session in the protocol's terms. Nothing here changes a session."""

from strata.session.views.notebook import Views

__all__ = ["Views"]
