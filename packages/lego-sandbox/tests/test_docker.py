"""What only containers promise, on a real Docker daemon and a real Podman service."""

import asyncio
import json
import os
import secrets
import socket
import sys
from dataclasses import replace

import pytest
from sandbox_kit import IMAGE, PLAIN, Host

from lego_sandbox import DockerBackend, Limits, SandboxError


@pytest.fixture
def context(tmp_path):
    """Makes a build folder that no daemon has seen."""

    def make(*lines, base=IMAGE):
        (tmp_path / "Dockerfile").write_text("\n".join([f"FROM {base}", f"LABEL test={secrets.token_hex(4)}", *lines]))
        return tmp_path

    return make


def own_containers(host):
    return [line.split()[0] for line in host.docker("ps", "-a", "--format", "{{.ID}} {{.Labels}}").splitlines()
            if str(host.cache) in line]  # fmt: skip


def test_an_image_is_built_and_set_up_once_per_content(daemon, context):
    stamp = "cat /proc/sys/kernel/random/uuid"
    folder = context("COPY data /data", f"RUN {stamp} > /built", "WORKDIR /repo")
    (folder / "data").write_text("one\n")
    spec = daemon.spec(image=folder, workdir=None, setup=f"{stamp} > set-up")

    async def look(backend):
        async with backend.start(spec) as sandbox:
            return (await sandbox.exec(["cat", "/data", "/built", "/repo/set-up"], timeout=30)).output

    async def main():
        async with daemon.backend() as backend:
            return set(await asyncio.gather(look(backend), look(backend)))

    (first,) = asyncio.run(main())
    os.utime(folder / "data", (1, 1))
    assert asyncio.run(main()) == {first}
    (folder / "data").write_text("two\n")
    assert asyncio.run(main()).pop().startswith("two\n")


def test_the_images_user_environment_and_files_are_honoured(daemon, context):
    folder = context(
        "RUN useradd -m -G audio dev && mkdir /repo && cd /repo && touch same edited gone && chown -R dev .",
        'ENV GREETING="a b" LD_PRELOAD=/no/such.so',
        'ENTRYPOINT ["false"]',
        "USER dev",
        "WORKDIR /repo",
    )

    async def work(sandbox):
        assert await sandbox.write({"new/a": (PLAIN, b"")})
        script = 'id -un; id -Gn; echo "$GREETING $HOME $PWD" > /dev/stdout; echo > edited; rm gone new/a; cat same'
        return (await sandbox.exec(["sh", "-c", script], timeout=30, env={"LD_PRELOAD": ""})), await sandbox.changes()

    result, changes = daemon.inside(work, image=folder, workdir=None, setup="true")
    assert result.output.splitlines() == ["dev", "dev audio", "a b /home/dev /repo"]
    assert changes == {"edited": (PLAIN, b"\n"), "gone": None}
    assert daemon.sh("id -u", image=folder, user="root", env={"LD_PRELOAD": ""}).output == "0\n"
    with pytest.raises(SandboxError, match="no user 'nobody2'"):
        daemon.sh("true", user="nobody2")


def test_an_image_with_no_program_in_it_still_gets_files_and_the_endpoint(docker, context):
    folder = context("COPY Dockerfile /app/a", base="scratch")
    with socket.create_server(("127.0.0.1", 0)) as server:
        content = docker.inside(lambda sandbox: sandbox.read("a"), image=folder, endpoint=server.getsockname())
    assert content.startswith(b"FROM scratch")


def test_a_volume_is_watched_and_counts_against_the_disk_limit(docker, context):
    async def work(sandbox):
        fill = "echo > a; i=0; while head -c 3000000 /dev/zero > /data/$i; do i=$((i + 1)); sleep 0.01; done"
        return (await sandbox.exec(["bash", "-c", fill], timeout=8)).limit, await sandbox.changes()

    found = docker.inside(work, image=context("VOLUME /app /data"), limits=Limits(disk_mb=20))
    assert found == ("disk", {"a": (PLAIN, b"\n")})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lines": ["RUN echo broken step; false"]}, "building .* failed: (?s:.*)broken step"),
        ({"lines": ["RUN sleep 30"], "build_timeout": 1}, "took over 1 s"),
        ({"setup": "echo bad set-up; false"}, "setting up .* failed: bad set-up"),
        ({"image": "--privileged"}, "is not an image name"),
        ({"image": None}, "needs an image"),
    ],
)
def test_an_image_that_cannot_be_had_is_an_error_with_its_cause(docker, context, fields, message):
    spec = {key: value for key, value in fields.items() if key != "lines"}
    with pytest.raises(SandboxError, match=message):
        docker.sh("true", **({"image": context(*fields["lines"])} if "lines" in fields else {}), **spec)
    assert docker.leftovers() == []


def test_a_container_has_no_network_and_few_capabilities_unless_it_opts_in(docker):
    async def work(sandbox):
        (details,) = json.loads(docker.docker("inspect", *own_containers(docker)))
        return details["HostConfig"], (await sandbox.exec(["ls", "/sys/class/net"], timeout=30)).output.split()

    config, interfaces = docker.inside(work, limits=Limits(cpus=0.5))
    assert (config["CapDrop"], config["Privileged"], config["NanoCpus"]) == (["ALL"], False, 500_000_000)
    assert "eth0" not in interfaces
    assert "eth0" in docker.inside(work, network=True)[1]


def test_starts_are_capped_and_a_warm_container_is_taken(docker):
    starting, most, total = 0, 0, 0

    class Counting(DockerBackend):
        async def _run(self, *arguments):
            nonlocal starting, most, total
            starting, total = starting + 1, total + 1
            most = max(most, starting)
            await super()._run(*arguments)
            starting -= 1

    async def trial(backend):
        async with backend.warm(docker.spec()), backend.start(replace(docker.spec(), watch="nothing")) as sandbox:
            return (await sandbox.exec(["sh", "-c", "ls /tmp; touch /tmp/used"], timeout=30)).output

    async def main():
        async with Counting(cache=docker.cache, max_starts=2) as backend:
            return await asyncio.gather(*(trial(backend) for _ in range(6)))

    assert asyncio.run(main()) == [""] * 6
    assert (most, total) == (2, 6)


def test_a_command_that_starves_the_supervisor_has_hit_the_memory_limit(docker):
    """Socket buffers and /dev/shm belong to no process, so the kernel may pick the supervisor."""

    async def work(sandbox):
        script = 'echo 1000 > /proc/1/oom_score_adj; echo 500 > /proc/self/oom_score_adj; exec python -c "$0"'
        hog = "import os\nf = os.memfd_create('x')\nwhile True: os.write(f, bytes(1 << 20))"
        return (await sandbox.exec(["sh", "-c", script, hog], timeout=30)).limit, await sandbox.changes()

    assert docker.inside(work, limits=Limits(memory_mb=50, changes_mb=1, output_mb=1)) == ("memory", None)


def test_a_container_that_the_host_kills_is_our_failure(docker):
    async def work(sandbox):
        running = asyncio.create_task(sandbox.exec(["sleep", "60"], timeout=60))
        await asyncio.to_thread(docker.docker, "kill", *own_containers(docker))
        await running

    with pytest.raises(SandboxError, match="the sandbox is gone"):
        docker.inside(work)


@pytest.mark.parametrize(
    ("address", "message"),
    [("unix:///no/such.sock", "no Docker socket at /no/such.sock"), ("tcp://127.0.0.1:1", "not on a Unix socket")],
)
@pytest.mark.skipif(sys.platform != "linux", reason="containers need Linux")
def test_without_a_daemon_it_says_what_to_do(tmp_path, address, message):
    with pytest.raises(SandboxError, match=message):
        Host("docker", address, tmp_path).sh("true")


def test_nydus_images_are_refused_where_the_snapshotter_is_not_active(docker):
    with pytest.raises(SandboxError, match="not the Nydus snapshotter"):
        asyncio.run(docker.backend(nydus_registry="127.0.0.1:1").__aenter__())


def test_a_set_up_that_writes_to_a_volume_fails_since_a_commit_would_lose_its_work(docker, context):
    folder = context("WORKDIR /app", "RUN echo secret > later", "VOLUME /app")
    with pytest.raises(SandboxError, match=r"Read-only.*VOLUME /app"):
        docker.sh("cat later", image=folder, setup="test ! -e later || rm later")
    assert docker.sh("cat /copy", image=folder, setup="cp later /copy").output == "secret\n"
    assert "lego-setup" not in docker.docker("volume", "ls")
