"""Who may ask the service for what, and how much. One middleware holds all of it, so a new route is covered."""

from trainwarden_server.security.access import Access
from trainwarden_server.security.middleware import SecurityMiddleware

__all__ = ["Access", "SecurityMiddleware"]
