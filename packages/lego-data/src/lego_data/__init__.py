"""Coding tasks as Harbor folders, and the order in which to train on them."""

from .harbor import find_tasks, read_task
from .sampler import EpochSampler
from .task import Task, TaskError
from .writer import write_task

__all__ = ["EpochSampler", "Task", "TaskError", "find_tasks", "read_task", "write_task"]
