import asyncio
import random
from contextlib import aclosing

import pytest

from lego_trainer.training.buffer import Buffer, Progress


async def run(rng, size, max_lag, steps, start, stop):
    """Trains until step `stop`. Gives (group, version at its start, version trained) and the progress."""
    version, trained = start.step, []

    async def produce(number):
        began = version
        for _ in range(int(rng.lognormvariate(2, 1.5))):
            await asyncio.sleep(0)
        return number, began

    async with aclosing(Buffer(produce, size, max_lag, steps, start)) as buffer:
        for version in range(start.step, stop):
            groups = await buffer.take(version)
            assert len(groups) == size
            trained += [(number, began, version) for number, began in groups]
            await asyncio.sleep(0)
        return trained, buffer.progress(stop)


@pytest.mark.parametrize("seed", range(60))
def test_every_group_is_trained_once_and_within_the_lag_also_across_a_resume(seed):
    rng = random.Random(seed)
    size, max_lag, steps = rng.randint(1, 4), rng.randint(0, 3), 12
    before, progress = asyncio.run(run(rng, size, max_lag, steps, Progress(), rng.randint(1, steps)))
    after, _ = asyncio.run(run(rng, size, max_lag, steps, progress, steps))
    assert sorted(number for number, _, _ in before + after) == list(range(size * steps))
    assert max(version - began for _, began, version in before + after) <= max_lag


def test_the_learner_goes_past_a_slow_group_until_that_is_due():
    async def main():
        release = asyncio.Event()

        async def produce(number):
            if number == 0:
                await release.wait()
            return number

        async with aclosing(Buffer(produce, 2, 1, 5, Progress())) as buffer:
            first, second = await buffer.take(0), asyncio.create_task(buffer.take(1))
            await asyncio.sleep(0.01)
            waited = not second.done()
            release.set()
            return first, waited, await second

    assert asyncio.run(main()) == ([1, 2], True, [0, 3])


def test_a_dead_producer_ends_the_run():
    async def produce(number):
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        asyncio.run(Buffer(produce, 1, 0, 1, Progress()).take(0))
