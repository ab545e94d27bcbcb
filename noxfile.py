"""`uv run nox` runs every check. `uv run nox -s bench -- NAME` runs benchmarks/NAME.py beside its peer."""

import os
import shutil
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.sessions = ["lint", "package", "examples", "integration", "harnesses"]

PROJECTS = {
    nox.project.load_toml(path)["project"]["name"]: path.parent
    for pattern in ("packages/*/pyproject.toml", "apps/*/pyproject.toml")
    for path in sorted(Path().glob(pattern))
}
IN_PARALLEL = ("-n2", "--dist=worksteal")
# nox would put temporary files in this repository, whose git and pytest settings the tests' projects would then find.
TEST_ENV = {"OMP_NUM_THREADS": "1", "TMPDIR": tempfile.gettempdir()}


def install(session: nox.Session, requirements: list[str], *options: str) -> None:
    """Our own packages are installed as wheels built here, by path: their names are not ours in any index."""
    wheels = Path(session.create_tmp())
    ours = list(PROJECTS) if "lego-trainer" in requirements else [name for name in requirements if name in PROJECTS]
    for name in ours:
        session.run_install("uv", "build", "--quiet", "--wheel", "--out-dir", wheels, PROJECTS[name], external=True)
    others = [name for name in requirements if name not in PROJECTS]
    session.install("--no-sources", *options, *map(str, wheels.glob("*.whl")), *others)


def test_alone(session: nox.Session, name: str, *options: str) -> None:
    project = nox.project.load_toml(PROJECTS[name] / "pyproject.toml")
    requirements = [name, "pytest-xdist>=3.6", *nox.project.dependency_groups(project, "test")]
    requirements += [need for need in project["project"]["dependencies"] if not need.startswith("lego-")]
    install(session, requirements, *options)
    if name == "lego-proxy":  # Its tests read real chat templates from this wheel, and must not have torch.
        session.install("--no-deps", "trl==1.21.0")
    session.run("pytest", "-q", "-n2", "--dist=loadfile", PROJECTS[name] / "tests", *session.posargs, env=TEST_ENV)


@nox.session(venv_backend="none")
def lint(session: nox.Session) -> None:
    """ruff on all code, and strict mypy on the source."""
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", *(folder / "src" for folder in PROJECTS.values()))


@nox.session
@nox.parametrize("name", list(PROJECTS), ids=list(PROJECTS))
def package(session: nox.Session, name: str) -> None:
    """A package's tests, against its built wheel installed alone."""
    test_alone(session, name)


@nox.session
@nox.parametrize("name", list(PROJECTS), ids=list(PROJECTS))
def lowest(session: nox.Session, name: str) -> None:
    """The same, with each of its dependencies at the lower bound."""
    test_alone(session, name, "--resolution", "lowest-direct")


@nox.session
def examples(session: nox.Session) -> None:
    """The libraries inside transformers and TRL, without the trainer."""
    install(session, ["lego-gspo", "lego-proxy", "lego-r3", "lego-sandbox", "lego-verifier", "trl==1.21.0"])
    session.run("pytest", "-q", "examples", *session.posargs, env=TEST_ENV)


@nox.session(venv_backend="none", name="install")
def install_from_empty(session: nox.Session) -> None:
    """docs/install.md from empty environments. Not in CI: pip takes minutes and 6 GB for each that has torch."""
    env = TEST_ENV | {"LEGO_TEST_INSTALL": "empty"}
    session.run("pytest", "-q", "integration_tests/test_install.py", *session.posargs, env=env)


@nox.session(venv_backend="none")
def integration(session: nox.Session) -> None:
    """All packages together, on a pretrained model."""
    session.run("pytest", "-q", *IN_PARALLEL, "integration_tests", *session.posargs, env=TEST_ENV)


@nox.session(venv_backend="none")
def harnesses(session: nox.Session) -> None:
    """The five third-party harnesses, each through a training step in Docker."""
    if not os.environ.get("LEGO_TEST_IMAGE"):
        session.skip("needs Docker, and LEGO_TEST_IMAGE: see docs/architecture.md")
    session.run("lego-rl", "prepare", "claude-code", "opencode", "openhands", "codex", "mini-swe-agent")
    session.run("pytest", "-q", *IN_PARALLEL, "harness_tests", *session.posargs, env=TEST_ENV)


def install_nydus(session: nox.Session) -> None:
    """Built once from its crate, in a few minutes."""
    root = session.cache_dir.resolve() / "nydus"
    session.run("cargo", "install", "--quiet", "--locked", "--root", root, "nydus-rs@2.2.0", external=True)
    session.env["PATH"] = f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}"


@nox.session(venv_backend="none")
def nydus(session: nox.Session) -> None:
    """The sandbox's tests on lazily loaded roots. Not in CI: it needs root, Docker, Rust and docker-registry."""
    if os.geteuid() or not os.environ.get("LEGO_TEST_IMAGE") or not shutil.which("docker-registry"):
        session.error("needs root, Debian's docker-registry, Docker and LEGO_TEST_IMAGE: see docs/architecture.md")
    install_nydus(session)
    for tests in (PROJECTS["lego-sandbox"] / "tests", "integration_tests/test_nydus_run.py"):
        session.run("pytest", "-q", tests, "-k", "nydus", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """One benchmark, in an environment with the peers that its header names."""
    scripts = {path.stem: path for path in Path("benchmarks").glob("*.py") if "# /// script" in path.read_text()}
    name, *arguments = session.posargs or [""]
    if name not in scripts:
        session.error(f"name a benchmark: nox -s bench -- {'|'.join(sorted(scripts))}")
    install(session, nox.project.load_toml(scripts[name])["dependencies"], "--compile-bytecode")
    if name == "nydus":
        install_nydus(session)
    session.run("python", scripts[name], *arguments, env={"TMPDIR": TEST_ENV["TMPDIR"]})
