"""Sandboxes for coding agents, and the harnesses that run in them."""

from .harnesses import HARNESSES, Connection, Harness, Launch
from .local import LocalBackend
from .sandbox import Backend, ExecResult, File, Files, Limits, Sandbox, SandboxError, Spec

__all__ = [
    "HARNESSES",
    "Backend",
    "Connection",
    "ExecResult",
    "File",
    "Files",
    "Harness",
    "Launch",
    "Limits",
    "LocalBackend",
    "Sandbox",
    "SandboxError",
    "Spec",
]
