"""The embedded engine: sampling in this process, on transformers."""

from .embedded import EmbeddedEngine

__all__ = ["EmbeddedEngine"]
