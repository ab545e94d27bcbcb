"""Runs one command under the memory and output limits. No process but the supervisor survives it."""

import os
import select
import signal
import socket
import time
from contextlib import suppress

_POLL_SECONDS = 0.05


def run(
    argv: list[str], env: dict[str, str], stdin: bytes, workdir: str, memory: int, max_output: int, host: socket.socket
) -> tuple[int, bytes, str | None]:
    """The exit code, the output, and the limit that ended it. Any word from the host means that time is up."""
    stdin_end, feed = os.pipe()
    drain, stdout_end = os.pipe()
    with open(feed, "wb", buffering=0) as feeder, open(drain, "rb", buffering=0) as reader:
        try:
            pid = _spawn(argv, env, workdir, stdin_end, stdout_end)
        except (OSError, ValueError) as error:
            return 127, f"{argv[0]}: {error}\n".encode(errors="replace"), None
        finally:
            os.close(stdin_end)
            os.close(stdout_end)
        os.set_blocking(feed, False)
        exited = os.pidfd_open(pid)
        watched = [exited, host.fileno(), drain]
        unfed, output, statuses = memoryview(stdin), bytearray(), dict[int, int]()
        limit, next_check = None, time.monotonic() + _POLL_SECONDS
        while pid not in statuses and limit is None:
            if not unfed:
                feeder.close()
            readable, writable, _ = select.select(watched, [feed] if unfed else [], [], _POLL_SECONDS)
            if writable:
                try:
                    unfed = unfed[feeder.write(unfed) or 0 :]
                except BrokenPipeError:
                    unfed = unfed[:0]
            if drain in readable:
                output += (chunk := reader.read(1 << 16))
                if not chunk:
                    watched.remove(drain)
            statuses = _reap(os.WNOHANG)
            if len(output) > max_output:
                limit = "output"
            elif host.fileno() in readable and pid not in statuses:
                limit = "time"
            elif time.monotonic() > next_check:
                limit = "memory" if _memory_in_use() > memory else None
                next_check = time.monotonic() + _POLL_SECONDS
        os.close(exited)
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        statuses = _reap(0) | statuses
        os.set_blocking(drain, False)
        output += reader.read() or b""
    code = os.waitstatus_to_exitcode(statuses[pid])
    return code if code >= 0 else 128 - code, bytes(output[:max_output]), limit


def _spawn(argv: list[str], env: dict[str, str], workdir: str, stdin: int, stdout: int) -> int:
    os.chdir(workdir)
    os.environ["PATH"] = env["PATH"]
    wiring = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate((stdin, stdout, stdout))]
    restored = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these, and a child would inherit that.
    return os.posix_spawnp(argv[0], argv, env, file_actions=wiring, setsid=True, setsigdef=restored)


def _reap(options: int) -> dict[int, int]:
    statuses = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, options))[0]:
            statuses[child[0]] = child[1]
    return statuses


def _memory_in_use() -> int:
    kilobytes = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            # A process whose first thread has exited shows its memory only under the others.
            thread = os.listdir(f"/proc/{pid}/task")[-1:] if pid != "1" else []
            for name in thread:
                with open(f"/proc/{pid}/task/{name}/status", "rb") as status:
                    counted = (b"RssAnon:", b"RssShmem:", b"VmSwap:", b"VmPTE:")
                    kilobytes += sum(int(line.split()[1]) for line in status if line.startswith(counted))
    return kilobytes * 1024
