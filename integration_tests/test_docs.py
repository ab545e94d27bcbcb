import re
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from lego_trainer.config import config_keys, load_config

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("packages/*/README.md"),
    *ROOT.glob("apps/*/README.md"),
    *ROOT.glob("examples/README.md"),
]
INSTALLER = r"\b(?:pipx? (?:install|download|wheel|run)|uv add|uv tool (?:install|run)|uvx|poetry add|--with)\b"


def block(path, language):
    return re.search(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL)[1]


def test_the_readmes_config_loads_and_the_manual_has_every_key(tmp_path):
    (tmp_path / "run.toml").write_text(block(ROOT / "README.md", "toml"))
    assert load_config(tmp_path / "run.toml", {}).tasks.train == tmp_path / "tasks/train"
    rows = [row for page in ROOT.glob("docs/*.md") for row in page.read_text().splitlines()]
    for key, field in config_keys():
        assert any(row.startswith(f"| `{key}` |") and field.description in row for row in rows), key


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_links_to_a_heading_find_it():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)#]*)#([^)]+)", page.read_text())
    ]
    lost = [(page.name, to, at) for page, to, at in links if at not in anchors(page.parent / to if to else page)]
    assert len(links) > 50 and lost == []


def test_no_library_requires_or_imports_another():
    for package in ROOT.glob("packages/*"):
        assert "lego" not in str(tomllib.loads((package / "pyproject.toml").read_text())["project"]["dependencies"])
        source = "".join(path.read_text() for path in package.glob("src/**/*.py"))
        assert set(re.findall(r"^\s*(?:from|import) (lego_\w+)", source, re.MULTILINE)) <= {
            package.name.replace("-", "_")
        }


def installs_by_name(text):
    """Commands that give one of our names with no URL after it, or the trainer to pip without its libraries."""
    commands = re.findall(rf"(?:uv )?{INSTALLER}[^`|;&\n]*", text.replace("\\\n", " "))
    named = re.compile(r"""[\s"']lego[-_]\w+(?![\w\[\],]* @ )""")
    alone = [c for c in commands if not c.startswith("uv") and "trainer" in c and "packages/" not in c]
    return [command for command in commands if named.search(command)] + alone


@pytest.mark.parametrize(
    ("command", "unsafe"),
    [
        ("pip install lego-gspo", True),
        ("uv pip install -U 'lego_gspo[transformers]>=0.1'", True),
        ("uvx lego-rl demo", True),
        ("pip install torch \\\n  lego-r3", True),
        ("pip install ./apps/trainer", True),
        ("pip install ./packages/* ./apps/trainer", False),
        ('uv add "lego-gspo[transformers] @ git+$REPO#subdirectory=packages/lego-gspo"', False),
    ],
)
def test_an_install_by_name_is_recognised(command, unsafe):
    assert bool(installs_by_name(command)) == unsafe


def test_no_page_example_or_message_installs_by_name():
    files = [*PAGES, *ROOT.glob("*/*/CHANGELOG.md"), *ROOT.glob("examples/*.py"), *ROOT.glob("*/*/src/**/*.py")]
    assert [(file.name, command) for file in files for command in installs_by_name(file.read_text())] == []


def test_no_index_can_meet_a_requirement_on_our_own_packages():
    projects = [tomllib.loads(path.read_text())["project"] for path in ROOT.glob("[pa]*/*/pyproject.toml")]
    versions = {project["name"]: project["version"] for project in projects}
    assert len(versions) == 8 and all("+" in version for version in versions.values())  # PyPI refuses these.
    for project in projects:
        for need in map(
            Requirement, chain(project["dependencies"], *project.get("optional-dependencies", {}).values())
        ):
            assert not need.name.startswith("lego") or need.specifier == f"=={versions[need.name]}"
