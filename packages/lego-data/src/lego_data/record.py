"""One record of SWE-bench, SWE-rebench, OpenSWE or SWE-smith. Unknown columns are ignored, and null is absent."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from .schema import Table, TestIds, Text

Family = Literal["swe-bench", "swe-rebench", "openswe", "swe-smith"]


def _matching(pattern: str, demand: str) -> Any:
    def check(value: Any) -> str:
        if not isinstance(value, str | int) or not re.fullmatch(pattern, str(value).strip(), re.ASCII):
            raise ValueError(f"{str(value)[:80]!r} {demand}")
        return str(value).strip()

    return BeforeValidator(check)


def _diff(patch: str) -> str:
    """A diff whose own headers end in CRLF was converted as a whole. In any other, CRLF is part of the files."""
    if not patch.strip():
        return ""
    if not (header := re.search(r"^(?:diff --git |\+\+\+ ).*", patch, re.MULTILINE)):
        raise ValueError("it is not a unified diff")
    patch = patch.replace("\r\n", "\n") if header[0].endswith("\r") else patch
    return patch if patch.endswith("\n") else patch + "\n"


_Diff = Annotated[str, AfterValidator(_diff)]
_Image = Annotated[str, _matching(r"[A-Za-z0-9][\w.:/@-]{0,500}", "is no image name")]
_FolderName = Annotated[
    str, _matching(r"\w[\w.+@=-]{0,199}", "cannot name a folder; use up to 200 letters, digits, '.', '_' and '-'")
]


class _Install(Table):
    test_cmd: Annotated[Text, BeforeValidator(lambda c: "\n".join(map(str, c)) if isinstance(c, list) else c)] = ""
    """What runs the tests: a line, or a list of them."""
    log_parser: str = ""
    """The name of the parser for its output."""
    image_name: _Image | None = None
    """Where some versions of SWE-rebench keep the image."""


class Record(Table):
    instance_id: _FolderName
    """The name of the task's folder."""
    problem_statement: Annotated[Text, Field(pattern=r"\S")]
    """The instruction."""
    repo: Annotated[str, _matching(r"\w[\w.:/@~-]*", "is no repository name")] | None = None
    """`owner/name`, or an address."""
    base_commit: Annotated[str, _matching(r"\w[\w./-]*", "is no commit")] | None = None
    """The commit in the image."""
    patch: _Diff = ""
    """The fix. In SWE-smith, the bug."""
    test_patch: _Diff = ""
    """The hidden tests."""
    fail_to_pass: TestIds = ()
    """Tests that the fix repairs."""
    pass_to_pass: TestIds = ()
    """Tests that must keep passing."""
    image: _Image | None = Field(None, validation_alias=AliasChoices("image", "docker_image", "image_name"))
    """Holds the repository and its dependencies."""
    install_config: Annotated[_Install, BeforeValidator(lambda c: json.loads(c) or {} if isinstance(c, str) else c)] = (
        _Install()
    )
    """SWE-rebench's description of the tests."""
    eval_script: Text = ""
    """Applies the hidden tests and runs them, in OpenSWE and from SWE-bench 5."""
    log_parser: str = ""
    """From SWE-bench 5."""
    dockerfile: Text = ""
    """OpenSWE's."""
    version: Annotated[str, BeforeValidator(str)] = ""
    """Of the repository, in SWE-bench."""

    def family(self) -> Family:
        if "OPENSWE_EXIT_CODE" in self.eval_script or (self.dockerfile and self.eval_script):
            return "openswe"
        from_smith = "swesmith" in f"{self.image} {self.repo}" or re.search(r"\.[0-9a-f]{8}\.\w", self.instance_id)
        if from_smith and not self.test_patch:
            return "swe-smith"
        return "swe-rebench" if self.install_config.test_cmd else "swe-bench"
