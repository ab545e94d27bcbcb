"""The installed package holds all that the dashboard's page asks for."""

import re

from lego_trainer.dashboard import STATIC


def test_every_file_that_a_page_names_is_shipped_with_its_licence():
    pages = [STATIC / "index.html", *STATIC.rglob("*.js")]
    named = {
        (page.parent / name).resolve()
        for page in pages
        for name in re.findall(r'(?:from |src=|href=)"([^"#]+)"', page.read_text())
    }
    assert named == {path.resolve() for path in STATIC.rglob("*") if path.suffix in (".js", ".css", ".svg")}
    assert {path.name for path in STATIC.glob("vendor/LICENSE*")} == {"LICENSE-htm.txt", "LICENSE-preact.txt"}


def test_no_script_of_ours_turns_text_into_markup():
    ours = "".join(path.read_text() for path in STATIC.rglob("*.js") if path.parent.name != "vendor")
    assert not re.search(r"(?i)innerHTML|outerHTML|insertAdjacentHTML|document\.write|eval\(", ours)
