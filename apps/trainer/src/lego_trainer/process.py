"""Settings of the trainer's own process."""

import atexit
import ctypes
import gc
import os
import platform
import resource

from .errors import SetupError

_FILES_PER_ROLLOUT = 12
_USUAL_THRESHOLD = gc.get_threshold()


def allow_open_files(concurrency: int) -> None:
    """The usual soft limit of 1024 would fail rollouts at random."""
    needed = 256 + concurrency * _FILES_PER_ROLLOUT
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise SetupError(f"rollout.concurrency needs {needed} open files; lower it, or raise `ulimit -Hn` from {hard}")
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def keep_freed_memory() -> None:
    """glibc hands each freed tensor back to the kernel, and a CPU update then spends a fifth of its time on faults."""
    if platform.libc_ver()[0] == "glibc":
        fast_bins, trim_threshold, mmap_max, arena_max = 1, -1, -4, -8
        for option, value in ((fast_bins, 0), (trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def tune_cpu_libraries() -> None:
    """Call it before importing torch."""
    # OpenMP waits by spinning for milliseconds, on cores that the sandboxes need.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Shapes rarely come back, and a thousand cached kernels scattered over the heap pin gigabytes of it.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def collect_rarely() -> None:
    """Searching torch's objects for cycles, while it is imported and again at the exit, takes a fifth of that time."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def collect_as_usual() -> None:
    """Before any weight is loaded, since a cycle may hold a large tensor."""
    gc.set_threshold(*_USUAL_THRESHOLD)
