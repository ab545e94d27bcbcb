"""The local sandbox, on real namespaces. Every listener and file that it must not reach is one that the test made."""

import asyncio
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import lego_sandbox
from lego_sandbox import Limits, LocalBackend, SandboxError, Spec

PLAIN, EXECUTABLE, LINK = 0o100644, 0o100755, 0o120000


def inside(work, **spec):
    async def main():
        async with LocalBackend() as backend, backend.start(Spec(**spec)) as sandbox:
            return await work(sandbox)

    return asyncio.run(main())


def sh(script, timeout=30, **spec):
    return inside(lambda sandbox: sandbox.exec(["sh", "-c", script], timeout=timeout), **spec)


def python(code, timeout=30, **spec):
    return inside(lambda sandbox: sandbox.exec(["python", "-c", code], timeout=timeout), **spec)


def host_processes(marker):
    listing = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            listing.append(path.read_bytes())
        except OSError:
            continue
    return [line for line in listing if line == f"sleep\0{marker}\0".encode()]


def test_public_names():
    assert sorted(lego_sandbox.__all__) == [
        *("Backend", "Connection", "ExecResult", "File", "Files", "HARNESSES", "Harness", "Launch", "Limits"),
        *("LocalBackend", "Sandbox", "SandboxError", "Spec"),
    ]


def test_a_command_gets_its_input_environment_and_files():
    big = b"x" * 1_000_000

    async def work(sandbox):
        script = 'wc -c; cat a.txt; echo " $NAME $PWD" >&2; exit 3'
        return await sandbox.exec(["sh", "-c", script], timeout=30, env={"NAME": "$(id)"}, stdin=big)

    result = inside(work, workdir="/usr/src/app", files={"a.txt": (PLAIN, b"hello")})
    assert (result.exit_code, result.output, result.limit) == (3, "1000000\nhello $(id) /usr/src/app\n", None)


def test_an_unknown_program_is_exit_code_127():
    assert inside(lambda sandbox: sandbox.exec(["no-such-program"], timeout=5)).exit_code == 127


def test_pytest_runs_but_no_other_installed_package_is_visible():
    result = sh("pytest -q; python -c 'import lego_sandbox'", files={"test_a.py": (PLAIN, b"def test_a(): pass")})
    assert "1 passed" in result.output
    assert "No module named 'lego_sandbox'" in result.output


def test_the_hosts_files_environment_and_processes_are_out_of_sight(tmp_path, monkeypatch):
    monkeypatch.setenv("LEGO_TEST_SECRET", "s3cret")
    (tmp_path / "secret").write_text("s3cret")
    script = f"cat {tmp_path}/secret /proc/*/environ; env; ls -d {Path.home()} {__file__} 2>/dev/null | wc -l"
    output = sh(script + "; echo /proc/[0-9]*").output
    assert "s3cret" not in output
    assert output.splitlines()[-2:] == ["0", "/proc/1 /proc/2"]


def test_a_command_has_no_privilege_and_no_way_to_get_any():
    script = """
        grep -c 'CapEff:.0000000000000000' /proc/self/status; ls /proc/$$/fd | xargs
        for attempt in 'touch /usr/bin/x' 'touch /opt/venv/x' 'mount -t tmpfs x /tmp' 'unshare -U true' \
            'test -w /proc/sys/kernel/core_pattern' 'prlimit --pid 1 --nofile=3:3' 'ls /proc/1/fd'
        do $attempt >/dev/null 2>&1 && echo "allowed: $attempt"; done
    """
    capabilities, descriptors, *allowed = sh(script).output.splitlines()
    assert (capabilities, allowed) == ("1", [])
    assert set(descriptors.split()) <= {"0", "1", "2", "3", "4"}
    assert "socket" not in sh("ls -l /proc/self/fd/").output


@pytest.mark.parametrize("call", ["socket.socket(socket.AF_VSOCK)", "os.memfd_create('x')"])
def test_calls_that_namespaces_do_not_contain_are_refused(call):
    assert "Function not implemented" in python(f"import os, socket; {call}").output


def test_only_the_endpoint_can_be_reached():
    code = """
import socket, sys
print([name for _, name in socket.if_nameindex() if name == "lo" or open(f"/proc/net/route").read().count(name)])
for port in sys.argv[1:]:
    try:
        with socket.create_connection(("127.0.0.1", int(port))) as connection:
            connection.sendall(b"ping")
            connection.shutdown(socket.SHUT_WR)
            print(connection.makefile().read())
    except OSError as error:
        print(type(error).__name__)
"""

    async def shout(reader, writer):
        writer.write((await reader.read()).upper())
        writer.close()

    async def main():
        servers = [await asyncio.start_server(shout, "127.0.0.1", 0) for _ in range(2)]
        allowed, other = (server.sockets[0].getsockname() for server in servers)
        async with LocalBackend() as backend, backend.start(Spec(endpoint=allowed)) as sandbox:
            return await sandbox.exec(["python", "-c", code, str(allowed[1]), str(other[1])], timeout=30)

    assert asyncio.run(main()).output.splitlines() == ["['lo']", "PING", "ConnectionRefusedError"]


def test_sandboxes_share_nothing():
    async def main():
        async with LocalBackend() as backend, backend.start(Spec()) as one, backend.start(Spec()) as two:
            waiting = asyncio.create_task(two.exec(["sh", "-c", "sleep 0.5; ls /tmp /app | xargs"], timeout=30))
            await one.exec(["sh", "-c", "touch /tmp/a /app/a; kill -9 -1; kill -9 0"], timeout=30)
            return await waiting

    result = asyncio.run(main())
    assert (result.exit_code, result.output) == (0, "/app: /tmp:\n")


@pytest.mark.parametrize(("ending", "limit"), [("sleep 100", "time"), ("true", None)])
def test_no_process_outlives_its_command(ending, limit):
    marker = random.Random(ending).randrange(10**6, 10**7)

    async def work(sandbox):
        result = await sandbox.exec(["sh", "-c", f"setsid sleep {marker} & sleep 0.2; {ending}"], timeout=1)
        return result.limit, host_processes(marker)

    assert inside(work) == (limit, [])


def test_uncharged_time_does_not_count():
    began = time.monotonic()
    result = inside(lambda s: s.exec(["sleep", "0.6"], timeout=0.2, uncharged=lambda: time.monotonic() - began))
    assert (result.exit_code, result.limit) == (0, None)


def test_memory_is_limited_over_all_processes():
    hog = "python -c \"import time; x = b'x' * (40 << 20); time.sleep(2)\""
    assert sh(hog, limits=Limits(memory_mb=100)).limit is None
    assert sh(f"{hog} & {hog} & {hog} & wait", limits=Limits(memory_mb=100)).limit == "memory"


def test_processes_are_limited():
    code = """
import os, time
for count in range(100):
    try:
        os.fork() or time.sleep(100)
    except OSError:
        break
print(count)
"""
    assert python(code, limits=Limits(processes=10)).output == "9\n"


@pytest.mark.parametrize("folder", ["/app", "/tmp", "/dev/shm", "$HOME"])
def test_disk_is_limited(folder):
    assert "No space left" in sh(f"head -c 9000000 /dev/zero > {folder}/x", limits=Limits(disk_mb=8)).output


def test_output_is_limited():
    result = sh("yes", limits=Limits(output_mb=1))
    assert (result.limit, len(result.output)) == ("output", 1 << 20)


def test_the_supervisor_survives_its_commands():
    async def work(sandbox):
        await sandbox.exec(["sh", "-c", "echo x > a; for s in $(seq 64); do kill -$s 1; done"], timeout=30)
        first = await sandbox.changes()
        await sandbox.exec(["sh", "-c", "chmod 0 a .; rm -rf /tmp; mv /usr /moved"], timeout=30)
        return first, await sandbox.changes()

    assert inside(work) == ({"a": (PLAIN, b"x\n")},) * 2


def test_changes_of_every_shape():
    files = dict.fromkeys(("same", "edited", "gone", "tool", "was_file", "was_folder/a"), (PLAIN, b"old"))
    script = r"""
        echo new > edited; rm -r gone was_file was_folder; chmod +x tool; mkdir was_file __pycache__ .git
        printf '\377\0' > was_file/b; ln -s /etc was_folder; mkfifo pipe; touch __pycache__/a.pyc .git/HEAD
    """

    async def work(sandbox):
        await sandbox.exec(["sh", "-c", script], timeout=30)
        return await sandbox.changes()

    assert inside(work, files=files) == {
        "edited": (PLAIN, b"new\n"),
        "gone": None,
        "tool": (EXECUTABLE, b"old"),
        "was_file": None,
        "was_file/b": (PLAIN, b"\xff\0"),
        "was_folder": (LINK, b"/etc"),
        "was_folder/a": None,
    }


def test_changes_written_into_a_fresh_sandbox_give_the_same_changes():
    def tree(rng):
        paths = {"/".join(rng.choices("ab", k=rng.randint(1, 3))) for _ in range(5)}
        leaves = sorted(path for path in paths if not any(other.startswith(path + "/") for other in paths))
        return {path: (rng.choice([PLAIN, EXECUTABLE, LINK]), rng.choice([b"/tmp", b"b"])) for path in leaves}

    async def main():
        async with LocalBackend() as backend:
            for rng in map(random.Random, range(40)):
                before, after = tree(rng), tree(rng)
                expected = {path: after.get(path) for path in {*before, *after} if before.get(path) != after.get(path)}
                async with backend.start(Spec(files=before)) as sandbox:
                    assert await sandbox.write(expected)
                    assert await sandbox.changes() == expected

    asyncio.run(main())


@pytest.mark.parametrize("script", ["truncate -s 1T sparse", "mkdir -p $(printf 'd/%.0s' $(seq 200))"])
def test_changes_past_the_limits_are_refused(script):
    async def work(sandbox):
        assert (await sandbox.exec(["sh", "-c", script], timeout=30)).exit_code == 0
        return await sandbox.changes()

    assert inside(work) is None


def test_write_replaces_links_and_read_takes_only_regular_files():
    async def work(sandbox):
        await sandbox.exec(["sh", "-c", "ln -s /tmp tests; ln -s /etc/passwd link; mkfifo pipe"], timeout=30)
        assert await sandbox.write({"tests/a": (PLAIN, b"ours")})
        assert not await sandbox.write({"../a": (PLAIN, b"")})
        return [await sandbox.read(path) for path in ("tests/a", "/tmp/a", "link", "pipe", "/proc/1/maps")]

    assert inside(work) == [b"ours", None, None, None, None]


def test_files_that_do_not_fit_are_an_error():
    with pytest.raises(SandboxError, match="No space left"):
        sh("true", files={"big": (PLAIN, bytes(2 << 20))}, limits=Limits(disk_mb=1))


def test_nothing_outlives_a_killed_host_process():
    program = """
import asyncio
from lego_sandbox import LocalBackend, Spec
async def main():
    async with LocalBackend() as backend, backend.start(Spec()) as sandbox:
        await sandbox.exec(["sleep", "7654321"], timeout=60)
asyncio.run(main())
"""

    def eventually(condition):
        deadline = time.monotonic() + 30
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
        return condition()

    with subprocess.Popen([sys.executable, "-c", program]) as host:
        started = eventually(lambda: host_processes(7654321))
        os.kill(host.pid, signal.SIGKILL)
    assert started
    assert eventually(lambda: not host_processes(7654321))


def test_without_namespaces_it_says_what_to_do():
    program = "import asyncio, lego_sandbox; asyncio.run(lego_sandbox.LocalBackend().__aenter__())"
    forbid = 'for kind in user mnt; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done; exec "$@"'
    command = ["unshare", "-Ur", "sh", "-c", forbid, "sh", sys.executable, "-c", program]
    error = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "SandboxError: The local sandbox cannot isolate here" in error
    assert "sysctl" in error


def test_connections_past_the_limit_are_closed():
    code = """
import socket, sys
connections = [socket.create_connection(("127.0.0.1", int(sys.argv[1]))) for _ in range(65)]
print(connections[-1].recv(1))
"""
    with socket.create_server(("127.0.0.1", 0), backlog=128) as server:
        address = server.getsockname()
        result = inside(lambda s: s.exec(["python", "-c", code, str(address[1])], timeout=30), endpoint=address)
    assert result.output == "b''\n"
