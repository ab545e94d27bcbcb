"""Launch descriptions: how to start a harness in a sandbox so that it talks to one rollout's endpoint."""

from collections.abc import Mapping
from types import MappingProxyType

from .launch import Connection, Harness, Launch
from .repair import repair

HARNESSES: Mapping[str, Harness] = MappingProxyType({"repair": repair})

__all__ = ["HARNESSES", "Connection", "Harness", "Launch"]
