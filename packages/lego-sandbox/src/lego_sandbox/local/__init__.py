"""The local back end: Linux namespaces, with nothing to install."""

from .backend import LocalBackend

__all__ = ["LocalBackend"]
