"""Rewards from hidden tests, run in a fresh sandbox."""

from .shell import Shell
from .verdict import HiddenTests, Verdict
from .verifier import GraderError, Verifier

__all__ = ["GraderError", "HiddenTests", "Shell", "Verdict", "Verifier"]
