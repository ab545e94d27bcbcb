import random

import pytest

from lego_trainer.evaluation.scores import Measure, Outcome, interval, score


def test_one_rollout_a_task_gives_wilsons_interval():
    assert interval([1] * 81 + [0] * 182, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval([0] * 20, 80) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize(("tasks", "samples", "shape"), [(36, 4, 0.3), (100, 1, 1), (20, 16, 5)])
def test_the_interval_holds_the_true_rate_about_95_times_in_100(tasks, samples, shape):
    rng, held = random.Random(0), 0
    for _ in range(600):
        rates = [rng.betavariate(shape, 2 * shape) for _ in range(tasks)]
        low, high = interval(
            [sum(rng.random() < rate for _ in range(samples)) / samples for rate in rates], tasks * samples
        )
        held += low <= 1 / 3 <= high
    assert 0.92 <= held / 600 <= 0.98


def test_tasks_weigh_the_same_and_one_with_too_few_rollouts_is_left_out():
    outcomes = [Outcome("a", True), *[Outcome("b", False, False)] * 2, Outcome("b", False), Outcome("b", True)]
    measures = Measure("pass@1", 1, 1), Measure("pass@2", 2, 2), Measure("1@12", 1, 12, 3), Measure("pass@8", 8, 8)
    found = [score(outcomes, measure) for measure in measures]
    assert [(each["value"], each["tasks"]) for each in found] == [(0.625, 2), (0.5, 1), (0.5, 1), (None, 0)]
