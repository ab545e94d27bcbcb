from pathlib import Path

import pytest

from lego_trainer.config import load_config
from lego_trainer.errors import SetupError

TEXT = 'steps = 5\n[model]\nname = "org/model"\n[tasks]\ntrain = "tasks"\n'


def load(folder, text=TEXT, **overrides):
    (folder / "my.toml").write_bytes(text.encode())
    return load_config(folder / "my.toml", overrides)


def test_paths_follow_the_file_and_overrides_the_current_folder(tmp_path):
    (tmp_path / "org/model").mkdir(parents=True)
    config = load(tmp_path, **{"tasks.validation": "here", "learner.lr": "3e-5", "loss.shuffle_rewards": "true"})
    assert (config.out, config.tasks.train) == (tmp_path / "runs/my", tmp_path / "tasks")
    assert (config.model.name, config.tasks.validation) == (str(tmp_path / "org/model"), Path.cwd() / "here")
    assert (config.steps, config.learner.lr, config.loss.shuffle_rewards) == (5, 3e-5, True)


def test_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    assert load(tmp_path, "\ufeff" + TEXT.replace("\n", "\r\n\r\n")) == load(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "[learner]\nlrr = 1", "unknown config key 'learner.lrr'; did you mean 'learner.lr'"),
        ("lr = 1\n" + TEXT, "did you mean 'learner.lr'"),
        (TEXT.replace("[model]", "[Model]"), "did you mean 'model.name'"),
        ('model = "x"', "did you mean 'model.name'"),
        ('[model]\nname = "x"', "tasks.train is not set"),
        (TEXT + "[loop]\ngroup_size = 1", "loop.group_size is 1"),
        (TEXT + "[learner]\nlr = inf", "learner.lr is inf"),
        (TEXT + "[rollout]\ntemperature = 0", "rollout.temperature is 0"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(tmp_path, text, message):
    with pytest.raises(SetupError, match=message) as caught:
        load(tmp_path, text)
    assert "\n" not in str(caught.value)


def test_every_mistake_is_named_at_once(tmp_path):
    with pytest.raises(SetupError) as raised:
        load(tmp_path, TEXT + "[learner]\nlrr = 1\nlr = 0", **{"step": "3", "loop.max_lag": "-1"})
    assert len(raised.value.args) == 4


def test_every_shipped_config_loads():
    root = Path(__file__).parents[3]
    configs = {path.stem: load_config(path, {}) for path in root.glob("recipes/*.toml")}
    assert len(configs) == 5 and all(config.vllm.replicas for config in configs.values())
    paper = configs["paper-opencode"]
    assert (paper.rollout.harness, paper.loop.groups_per_step * paper.loop.group_size) == (("opencode",), 512)


def test_a_real_harness_gets_a_budget_that_it_can_work_in(tmp_path):
    assert load(tmp_path).rollout.max_turns == 3
    rollout = load(tmp_path, **{"rollout.harness": "codex, repair", "rollout.max_reply_tokens": "99"}).rollout
    assert (rollout.harness, rollout.max_turns, rollout.max_reply_tokens) == (("codex", "repair"), 200, 99)
