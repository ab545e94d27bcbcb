"""Config files as people paste and leave them."""

import pytest

from lego_trainer.config import load_config
from lego_trainer.errors import SetupError


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("steps =\xa03", r"line 3.*'steps =\\xa03'"),
        ("out = \u201cruns\u201d", r"line 3.*\\u201cruns"),
        ('out = ""', "out is empty"),
        ('tasks.validation = " "', "tasks.validation is empty"),
    ],
)
def test_a_fault_that_cannot_be_seen_is_shown(tmp_path, line, message):
    (tmp_path / "run.toml").write_text(f'model.name = "m"\r\ntasks.train = "t"\r\n{line}\r\n', encoding="utf-8")
    with pytest.raises(SetupError, match=message):
        load_config(tmp_path / "run.toml", {})
