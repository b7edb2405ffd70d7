import asyncio
import random
import unittest

from sglang_vl_fastpath.processor.workers.admission import Admission, Lane


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


class TestAdmission(unittest.IsolatedAsyncioTestCase):
    async def test_a_stream_of_short_clips_does_not_starve_a_long_one(self):
        admission = Admission(160)
        held = [await admission.enter(10) for _ in range(12)]
        long = asyncio.create_task(admission.enter(10**6))
        for _ in range(12):
            await settle()
            self.assertFalse(long.done())
            held.pop(0)()
            (await asyncio.wait_for(admission.enter(10), 5))()
        await asyncio.wait_for(long, 5)
        await asyncio.wait_for(admission.enter(10), 5)

    async def test_random_arrivals_and_cancellations_keep_the_bound_and_lose_no_room(self):
        rng, lane, held = random.Random(0), Lane(100), []

        async def clip(size):
            leave = await lane.enter(size)
            held.append(min(size, 100))
            try:
                self.assertLessEqual(sum(held), 100)
                await settle()
            finally:
                held.remove(min(size, 100))
                leave()

        tasks = []
        for _ in range(500):
            tasks.append(asyncio.create_task(clip(rng.choice([0, 5, 40, 70, 300]))))
            await asyncio.sleep(0)
            rng.choice(tasks[-20:]).cancel() if rng.random() < 0.3 else None
        results = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)
        self.assertEqual({type(result) for result in results}, {type(None), asyncio.CancelledError})
        self.assertTrue(lane.is_open_to(100))
