"""The commands of docs/install.md, taken from its text, and each README's examples in the environment that results.

By default there is no index. An environment starts with the third-party dependencies that the package declares, linked
from this one, and a stranger offers wheels under our names. With LEGO_TEST_INSTALL=empty it starts with nothing.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
FROM_EMPTY = os.environ.get("LEGO_TEST_INSTALL") == "empty"
LIBRARIES = sorted(path.name for path in ROOT.glob("packages/*"))
OURS = [*LIBRARIES, "lego-trainer"]
WAYS = ["uv-wheel", "pip-wheel", "uv-git", "pip-git"]
WORKSPACE = tomllib.loads((ROOT / "pyproject.toml").read_text())


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def documented(heading, way):
    """The section's one command for this installer and source."""
    section = (ROOT / "docs/install.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    installer, _, source = way.partition("-")
    lines = "".join(blocks(section, "sh")).splitlines()
    (command,) = [line for line in lines if line.startswith(installer) and ("git+" in line) == (source == "git")]
    return command


def install_command(name, way):
    if name == "lego-trainer":
        return documented("The trainer", way)
    return documented("One package", way).replace("gspo", name.removeprefix("lego-"))


def third_party(requirements):
    """The distributions here that these need, however indirectly."""
    found, seen, waiting = {}, set(), [Requirement(text) for text in requirements]
    while waiting:
        wanted = waiting.pop()
        distribution = importlib.metadata.distribution(wanted.name)
        found[distribution.name] = distribution
        for extra in {"", *wanted.extras}:
            if (distribution.name, extra) not in seen:
                seen.add((distribution.name, extra))
                needs = map(Requirement, distribution.requires or ())
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return [distribution for name, distribution in found.items() if name not in OURS]


def write_strangers_wheel(folder, name, version):
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


@dataclass(frozen=True)
class Site:
    """A clone with its wheels built, and what the installers are told."""

    clone: Path
    pip: Path
    env: dict[str, str]


class Environment:
    def __init__(self, site, folder):
        self._site, self.folder, self._log = site, folder / "venv", folder / "pip.log"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.folder], check=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.folder}))
        # One pip serves all environments, as `ensurepip` would take seconds for each.
        (script := self.folder / "bin/pip").write_text(f'#!/bin/sh\nexec python {site.pip} "$@"\n')
        script.chmod(0o755)

    def provide(self, *requirements):
        """Links keep the bytecode, without which importing torch takes most of the test's time."""
        for distribution in third_party(requirements):
            for name in {line.split(",")[0].split("/")[0] for line in distribution.read_text("RECORD").splitlines()}:
                source, target = distribution.locate_file(name), self.packages / name
                if name != "__pycache__" and not target.exists():
                    shutil.copytree(source, target) if name.endswith(".dist-info") else target.symlink_to(source)

    def run(self, *argv, cwd=None, check=True):
        path = os.pathsep.join([str(self.folder / "bin"), os.environ["PATH"]])
        env = self._site.env | {"PATH": path, "VIRTUAL_ENV": str(self.folder), "PIP_LOG": str(self._log)}
        done = subprocess.run(argv, cwd=cwd or self.folder.parent, env=env, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def shell(self, command, check=True):
        return self.run("bash", "-c", command, cwd=self._site.clone, check=check)

    def ours(self):
        """Where each of our names was installed from; None for a name that was looked up."""
        installed = [d for d in importlib.metadata.distributions(path=[str(self.packages)]) if d.name in OURS]
        return {d.name: json.loads(d.read_text("direct_url.json") or "{}").get("url") for d in installed}

    def looked_up_by_pip(self):
        log = self._log.read_text() if self._log.exists() else ""
        return set(re.findall(r"to search for versions of (lego[\w-]+)", log))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "packages", "apps", "pyproject.toml"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (folder / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "clone" / name)
    identity = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    commit = f"git init -q && git add . && git {identity} commit -qm snapshot"
    subprocess.run(commit, shell=True, cwd=folder / "clone", check=True)
    date = WORKSPACE["tool"]["uv"]["exclude-newer"]
    tools = [
        "uv",
        "pip",
        "install",
        "--quiet",
        "--compile-bytecode",
        "--exclude-newer",
        date,
        "--python",
        sys.executable,
    ]
    subprocess.run([*tools, "--target", folder / "tools", "pip"], check=True)
    env = {**os.environ, "REPO": (folder / "clone").as_uri(), "PIP_NO_CACHE_DIR": "1", "UV_EXCLUDE_NEWER": date}
    site = Site(folder / "clone", folder / "tools/pip", env)
    builder = Environment(site, folder)
    builder.shell(documented("Building the wheels", "uv"))
    if not FROM_EMPTY:
        builder.shell(f"pip download --quiet --dest {folder / 'offered'} hatchling")
        for name in OURS:
            for version in (importlib.metadata.version(name).partition("+")[0], "99"):
                write_strangers_wheel(folder / "offered", name, version)
        (folder / "uv.toml").write_text(f'no-index = true\nfind-links = ["{folder / "offered"}"]\n')
        env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder / "offered")}
        env |= {"UV_CONFIG_FILE": str(folder / "uv.toml"), "UV_CACHE_DIR": str(folder / "cache")}
    return site


@pytest.fixture
def environment(site, tmp_path):
    yield (environment := Environment(site, tmp_path))
    shutil.rmtree(environment.folder)


def install(environment, name, way):
    if not FROM_EMPTY:
        environment.provide(name)
    environment.shell(install_command(name, way))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", OURS)
def test_it_installs_from_our_files_alone(site, environment, name, way):
    install(environment, name, way)
    sources = environment.ours()
    assert sorted(sources) == sorted(OURS if name == "lego-trainer" else [name])
    assert all(url and url.startswith(site.clone.as_uri()) for url in sources.values()), sources
    assert not environment.looked_up_by_pip()
    source = next(site.clone.glob(f"*/*/src/{name.replace('-', '_')}"))
    for file in (path for path in source.rglob("*") if path.is_file()):
        assert (environment.packages / file.relative_to(source.parent)).read_bytes() == file.read_bytes()
    # The files are the same every way, so where the dependencies are too, one run is enough.
    if FROM_EMPTY or way == WAYS[0]:
        try_out(environment, name)


def try_out(environment, name):
    if name == "lego-trainer":
        assert "demo" in environment.run(environment.folder / "bin/lego-rl", "--help").stdout
        assert "mine" in environment.run(environment.folder / "bin/lego-data", "--help").stdout
        environment.run("python", "-c", "import lego_trainer.training.train")
        return
    examples = blocks((ROOT / "packages" / name / "README.md").read_text(), "python")
    assert examples
    for example in examples:
        # What a README says to install for an example; everything else must have come with the package.
        if "from transformers" in example and FROM_EMPTY:
            environment.shell("uv pip install transformers")
        elif "from transformers" in example:
            environment.provide("transformers")
        if name == "lego-verifier" and "lego_sandbox" in example:
            install(environment, "lego-sandbox", "uv-wheel")
        environment.run("python", "-c", example)


@pytest.mark.skipif(FROM_EMPTY, reason="it would install torch once more")
@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_an_extra_is_asked_for_before_the_url(environment, installer):
    requirement = re.search(r'`("lego-gspo\[.*?")`', (ROOT / "docs/install.md").read_text())[1]
    environment.provide("lego-gspo")
    refused = environment.shell(f"{installer} install {requirement}", check=False)
    assert refused.returncode and "transformers" in refused.stderr  # There is no index to get it from.
    assert not environment.looked_up_by_pip()


@pytest.mark.skipif(FROM_EMPTY, reason="the installer would ask a real index for our names")
@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_the_trainer_alone_fails_and_takes_no_strangers_library(environment, installer):
    environment.provide("lego-trainer")
    refused = environment.shell(f"{installer} install dist/lego_trainer-*.whl", check=False)
    assert refused.returncode and "+lego" in refused.stderr and environment.ours() == {}
    environment.shell(f"{installer} install lego-verifier")  # The stranger was within reach.
    assert environment.ours() == {"lego-verifier": None}
    assert environment.looked_up_by_pip() >= ({"lego-verifier"} if installer == "pip" else set())


@pytest.mark.skipif(not FROM_EMPTY, reason="installing from git has pip build the same wheels")
def test_pip_builds_the_wheels_that_uv_does(site, environment, tmp_path):
    environment.shell(documented("Building the wheels", "pip").replace(" dist ", f" {tmp_path} "))
    built, expected = (
        {w.name: w.read_bytes() for w in place.glob("*.whl")} for place in (tmp_path, site.clone / "dist")
    )
    assert len(built) == len(OURS) and built == expected
