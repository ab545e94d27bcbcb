"""Record and replay the expert routes of mixture-of-experts models."""

from .recording import Recording, record
from .replaying import replay
from .routers import RoutingError, find_routers

__all__ = ["Recording", "RoutingError", "find_routers", "record", "replay"]
