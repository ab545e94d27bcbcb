"""Process 1 of a sandbox: it serves the host's requests, and its exit ends everything inside.

Commands cannot signal, trace or impersonate it: the kernel shields process 1, and it keeps capabilities that they lack.
"""

import fcntl
import os
import resource
import signal
import socket
import struct

from . import command, files, linux, mounts, wire

_MB = 1 << 20


def serve(channel: socket.socket, handover: socket.socket) -> None:
    workdir, baseline, limits, port = wire.receive(channel)
    _set_up(limits)
    with handover:
        if port:
            with socket.create_server(("127.0.0.1", port)) as listener:
                socket.send_fds(handover, [b"!"], [listener.fileno()])
    os.makedirs(workdir, exist_ok=True)
    files.write(workdir, baseline)
    channel.sendall(wire.frame((None, None)))
    while request := wire.receive(channel):
        reply: object
        match request:
            case ("exec", argv, env, stdin):
                reply = command.run(
                    argv, env, stdin, workdir, limits["memory_mb"] * _MB, limits["output_mb"] * _MB, channel
                )
            case ("write", written):
                reply = files.try_write(workdir, written)
            case ("read", path):
                reply = files.read(os.path.join(workdir, path), limits["changes_mb"] * _MB)
            case ("changes",):
                reply = files.changes(workdir, baseline, limits["changes_mb"] * _MB)
            case _:
                continue  # An interrupt: `command.run` has seen it, or it came too late.
        channel.sendall(wire.frame((None, reply)))


def _set_up(limits: dict[str, int]) -> None:
    os.setsid()
    mounts.enter_root(limits["disk_mb"])
    socket.sethostname("sandbox")
    set_interface_flags, up = 0x8914, 1
    with socket.socket() as probe:
        fcntl.ioctl(probe, set_interface_flags, struct.pack("16sH22x", b"lo", up))
    # In a user namespace of its own, a command could mount a disk with no limit.
    linux.write_proc("sys/user/max_user_namespaces", "0")
    # If the host runs out of memory, sandboxes go first.
    linux.write_proc("self/oom_score_adj", "900")
    linux.call("prctl", linux.PR_SET_DUMPABLE, 0, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_NPROC, (limits["processes"] + 1,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Process 1 receives only the signals that it handles, so it handles none.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
