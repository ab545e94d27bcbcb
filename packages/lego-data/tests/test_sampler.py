import json
import random

import pytest

from lego_data import EpochSampler, Sampler, TaskError, read_exclusions

IDS = [f"t{n}" for n in range(80)]


def train(sampler, groups, rate):
    """Each task is drawn four groups before its rewards arrive."""
    drawn = []
    for group in groups:
        sampler.task(group + 4)
        drawn.append(task := sampler.task(group))
        rng = random.Random(group)
        sampler.observe(task, [rng.random() < rate(task, group) for _ in range(8)])
    return drawn


def a_fifth_is_mixed(task, _):
    return [0, 0, 0, 0.5, 1][int(task[1:]) % 5]


def test_epochs_are_those_of_the_epoch_sampler_less_what_is_excluded():
    sampler, order = Sampler(IDS, 3), [EpochSampler(IDS, 3)[n] for n in range(160)]
    sampler.exclude(["T1", "unknown"])
    assert [sampler.task(n) for n in range(158)] == [task for task in order if task != "t1"]
    with pytest.raises(TaskError, match="every task"):
        sampler.exclude(IDS)


@pytest.mark.parametrize("revisit", [0.4, 1])
@pytest.mark.parametrize("stop", [1, 37, 150])
def test_a_resumed_sampler_draws_what_an_unbroken_one_does(revisit, stop):
    first, second, unbroken = (Sampler(IDS, stop, revisit) for _ in range(3))
    drawn = train(first, range(stop), a_fifth_is_mixed)
    second.restore(json.loads(json.dumps(first.state(range(stop, stop + 4)))))
    assert drawn + train(second, range(stop, 300), a_fifth_is_mixed) == train(unbroken, range(300), a_fifth_is_mixed)


def test_the_adaptive_sampler_prefers_mixed_tasks_revisits_the_rest_and_follows_change():
    sampler = Sampler(IDS, 0, 0.4)
    early = train(sampler, range(500), a_fifth_is_mixed)
    assert sum(a_fifth_is_mixed(task, 0) == 0.5 for task in early) > 2 * 500 / 5
    assert set(early) == set(IDS)
    late = train(sampler, range(500, 1200), lambda task, _: 0.5 if task.endswith("0") else 1)[-200:]
    assert sum(task.endswith("0") for task in late) > 2 * 200 / 10


def test_an_exclusion_list_as_people_save_it(tmp_path):
    (tmp_path / "list").write_bytes("\ufeff# by hand\r\n a \r\n\r\nb  # flaky, slow\ntasks/c/".encode())
    assert read_exclusions(tmp_path / "list") == ["a", "b", "c"]


@pytest.mark.parametrize("text", ["a, b", "a;slow", "a\tslow", '"a"', "- a", '{"id": "a"}', "['a']", "a\0"])
def test_an_exclusion_list_that_would_exclude_nothing_is_refused(tmp_path, text):
    (tmp_path / "list").write_text(f"fine\n{text}\n")
    with pytest.raises(TaskError, match=r"list:2: .* is no task id|holds a NUL"):
        read_exclusions(tmp_path / "list")
