import asyncio
import random
from types import SimpleNamespace

import pytest

from lego_trainer.serving.routing import Routing
from lego_trainer.workers.dispatch import Dispatcher
from lego_trainer.workers.hosting import WorkerLostError


def job(name, task="t"):
    return SimpleNamespace(id=name, task=SimpleNamespace(id=task))


class Workers:
    """Each rollout takes a few turns of the event loop, and a worker can be made to die."""

    def __init__(self, rng):
        self.rng, self.made, self.order = rng, [], []

    async def start(self, number):
        worker = SimpleNamespace(dead=False, running=0, most=0, version=None)

        async def call(method, *arguments):
            if worker.dead:
                raise WorkerLostError("dead")
            if method == "route":
                worker.version = arguments[0].version

        async def roll_out(job):
            self.order.append(job.id)
            worker.running += 1
            worker.most = max(worker.most, worker.running)
            try:
                for _ in range(self.rng.randrange(1, 9)):
                    await asyncio.sleep(0)
                    await call("ping")
            finally:
                worker.running -= 1
            return worker.version

        worker.call, worker.roll_out, worker.close = call, roll_out, lambda: asyncio.sleep(0)
        self.made.append(worker)
        return worker


@pytest.mark.parametrize("seed", range(20))
def test_no_slot_is_lost_or_doubled_whatever_dies_or_is_cancelled(seed):
    rng = random.Random(seed)
    workers = Workers(rng)

    async def main():
        async with Dispatcher(workers.start, 3, 7) as dispatcher:
            await dispatcher.route(Routing(version=5))
            running = [asyncio.ensure_future(dispatcher.roll_out(job(n, n // 4))) for n in range(60)]
            for _ in range(30):
                await asyncio.sleep(0)
                rng.choice(running).cancel()
                rng.choice(workers.made).dead |= rng.random() < 0.2
            results = await asyncio.wait_for(asyncio.gather(*running, return_exceptions=True), 20)
            return results, sum(seat.free for seat in dispatcher._seats)

    results, free = asyncio.run(main())
    assert {result for result in results if not isinstance(result, BaseException)} == {5}
    assert free == 7 and max(worker.most for worker in workers.made) <= 3


def test_validation_goes_before_waiting_training_rollouts():
    workers = Workers(random.Random(0))

    async def main():
        async with Dispatcher(workers.start, 1, 1) as dispatcher:
            await asyncio.gather(*(dispatcher.roll_out(job(name), urgent=name == "v") for name in "abcv"))

    asyncio.run(main())
    assert workers.order == list("avbc")
