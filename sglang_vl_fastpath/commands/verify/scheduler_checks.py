"""The checks of `verify` that follow a request into the scheduler's caches."""

import asyncio
import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from sglang_vl_fastpath.commands.verify.patched import Patched, is_applied
from sglang_vl_fastpath.scheduler.embedding import cache as embedding_cache
from sglang_vl_fastpath.testing import parts, path
from sglang_vl_fastpath.testing.compare import assert_identical, distance
from sglang_vl_fastpath.testing.local_scheduler import LocalScheduler
from sglang_vl_fastpath.testing.samples import encode_image, gif_clip, picture

_FAMILY = "qwen2_vl"
_WRONG_ROW = 0.1  # rounding stays below this distance, and another row is at about 1


class _Server:
    def __init__(self, processor: parts.Processor) -> None:
        self.processor, self.model, self.calls = processor, path.build_model(processor), 0
        self.model.visual.register_forward_pre_hook(self._count)

    def _count(self, *_: object) -> None:
        self.calls += 1

    def sent(self, *kinds: str) -> tuple[list[int], Any]:
        family = self.processor.family
        text = "".join(getattr(family, f"{kind}_mark") for kind in kinds)
        media = (
            [encode_image(picture(150, 100))] * ("image" in kinds),
            [gif_clip(84, 56, 8)] * ("video" in kinds),
        )
        return path.deliver(self.processor, asyncio.run(self.processor.process(text, *media)))

    def prepared_video(self, video: object, salt: str | None = None) -> Any:
        prompt = self.processor.family.prompt(videos=1)
        return asyncio.run(self.processor.process(prompt, videos=[video], cache_salt=salt))

    def embed(self, *requests: tuple[list[int], Any]) -> torch.Tensor:
        return path.embed(self.model, *((ids, inputs, 0, len(ids)) for ids, inputs in requests))


@contextlib.contextmanager
def _serving(patched: Patched, name: str, cache_bytes: int = 0) -> Iterator[_Server | None]:
    """None if the patch is not in place."""
    parts.start_ranks()
    from sglang.srt.managers import mm_schedule

    with patched("-tower_graph", fix=name), contextlib.closing(parts.Processor(_FAMILY)) as processor:
        mm_schedule.init_mm_embedding_cache(cache_bytes)
        embedding_cache.clear()
        yield _Server(processor) if is_applied(name) else None


def chat_prefix(patched: Patched) -> None:
    with _serving(patched, "chat_prefix") as server:
        if server:
            (first, _), (second, inputs) = server.sent("video"), server.sent("video", "image")
            assert_identical(second[: len(first)], first, "the start of the second turn")
            assert_identical([item.is_image() for item in inputs.mm_items], [False, True], "the items' order")


def growing_list(patched: Patched) -> None:
    with _serving(patched, "chat_prefix") as server:
        if server and is_applied("frame_steps"):
            frames = [picture(112, 112, seed) for seed in range(6)]
            scheduler = LocalScheduler(server.processor, server.model)
            for count in (4, 6):
                scheduler.take(server.prepared_video(frames[:count]))
            tokens_a_step = len(scheduler.ids) - len(scheduler.computed[0])
            assert_identical(
                scheduler.computed[1].start >= 2 * tokens_a_step, True, "that old steps were found"
            )


def early_prefill(patched: Patched) -> None:
    """The server's own part, which sends the early requests, does not run here."""
    clip = gif_clip(336, 336, 56)
    with _serving(patched, "chat_prefix") as server:
        if server and is_applied("early_prefill"):
            early = LocalScheduler(server.processor, server.model)
            early.take(server.prepared_video(clip))
            whole = LocalScheduler(server.processor, server.model)
            whole.takes_early_requests = False
            whole.take(server.prepared_video(clip, salt="so that nothing is cached"))
            assert_identical(sum(map(len, early.computed)), len(whole.ids), "the number of embedded tokens")
            if max(map(distance, early.rows, whole.rows)) > _WRONG_ROW:
                raise AssertionError("the embeddings of a video's stretches are not those of the whole")


def kept_embeddings(patched: Patched) -> None:
    with _serving(patched, "embedding_cache") as server:
        if server:
            *_, made, found = (server.embed(server.sent("image")) for _ in range(3))
            assert_identical((found, server.calls), (made, 2), "the third turn's rows, and the tower's calls")


def mixed_batches(patched: Patched) -> None:
    with _serving(patched, "mixed_batches") as server:
        if server:
            ids, inputs = given = server.sent("image")
            rows, [item] = server.embed(given), inputs.mm_items
            [(first, last)] = item.offsets
            item.feature, item.precomputed_embeddings = None, rows[first : last + 1].clone()
            assert_identical(server.embed((ids, inputs), server.sent("image")), torch.cat([rows, rows]))


def fresh_embeddings(patched: Patched) -> None:
    from sglang.srt.managers import mm_schedule
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

    with _serving(patched, "fresh_embeddings", 1 << 30) as server:
        if server:
            server.embed(server.sent("image"))
            with contextlib.suppress(AttributeError):  # even an update that fails may have changed weights
                SchedulerWeightUpdaterManager.update_weights_from_disk(SimpleNamespace(), None)
            assert_identical(len(mm_schedule.embedding_cache), 0, "the number of old embeddings")
