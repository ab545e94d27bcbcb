"""Programming problems as tasks: one file to write, public tests that give feedback, and private ones that grade."""

from .folder import problem_files
from .problem import Problem
from .records import ProblemFamily, problem_family, read_problem

__all__ = ["Problem", "ProblemFamily", "problem_family", "problem_files", "read_problem"]
