"""Our subclass of SGLang's processor. While its patch is not in force, each method is SGLang's."""

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.processor import images, items, reading, routes, serving, short_way, upstream
from sglang_vl_fastpath.processor.backgrounds import is_warm_up
from sglang_vl_fastpath.processor.call import Call
from sglang_vl_fastpath.processor.job import Wanted
from sglang_vl_fastpath.processor.limits import Limits, items_in
from sglang_vl_fastpath.processor.setup import Setup, family_for
from sglang_vl_fastpath.processor.switches import Switches

if TYPE_CHECKING:
    _Base = Any  # SGLang's processor, which follows these classes in the subclass's bases
else:
    _Base = object


@functools.cache
def of(base: type) -> type:
    """It has its base's names, which SGLang hashes into the identity of every item."""
    own = (_Processor, *[_ImageCache] * hasattr(base, "artifact_modality"))
    return type(base.__name__, (*own, base), {"__module__": base.__module__, "fastpath_base": base})


def _in_force(self: Any) -> AppliedPatch | None:
    return self.fastpath_patch and self.fastpath_patch.successor()


class _Processor(_Base):
    fastpath_patch: AppliedPatch | None = None
    fastpath: Setup | None = None  # which the scheduler's copy does without
    _fastpath_setting: str | None = None

    async def process_mm_data_async(
        self,
        image_data: Any,
        input_text: object,
        request_obj: upstream.Request,
        *args: object,
        **kwargs: object,
    ) -> upstream.Output:
        stock = functools.partial(
            super().process_mm_data_async, image_data, input_text, request_obj, *args, **kwargs
        )
        patch = _in_force(self) if self.fastpath else None
        # SGLang's own cache does not know the fixes, and `apply` can change them under a living processor.
        if self._fastpath_setting != (setting := patch.setting if patch else None):
            self._fastpath_setting = setting
            self.mm_preprocess_cache.clear()
        if patch is None or self.fastpath is None:
            return await stock()
        media = {"image": items_in(image_data), "video": items_in(request_obj.video_data)}
        switches = Switches.around(patch)
        if getattr(request_obj, "mm_hashes", None) and not upstream.hashes_all_inputs():
            # SGLang 0.5 gives these to the items in stock's order, in the place of their own hashes.
            switches = switches.without("chat_prefix", "embedding_cache", "early_hash")
        call = Call(self, patch, self.fastpath.family, switches, input_text, media, request_obj)
        with routes.naming_the_row(request_obj):
            return await serving.serve(call, self.fastpath, stock)

    def process_and_combine_mm_data(self, *args: object, **kwargs: object) -> object:
        """On SGLang's path. asyncio cannot put StopIteration into a future, so the request would hang."""
        with contextlib.suppress(StopIteration) if _in_force(self) else contextlib.nullcontext():
            return super().process_and_combine_mm_data(*args, **kwargs)
        raise ValueError("The prompt has more image or video placeholders than the request has media.")

    def compute_mrope_positions(self, input_ids: Sequence[int], mm_items: list[upstream.Item]) -> object:
        """The scheduler's, for a request that came without positions.

        Stock forgets Qwen2.5-VL's timing there, and all but GLM's last image and video. It also looks for pad
        tokens in ids whose pads the scheduler has already replaced by hashes.
        """
        patch = _in_force(self)
        if fix := patch and patch.sibling("fallback_positions"):
            ids, data = list(input_ids), items.position_data(mm_items)
            for item in mm_items:
                for first, last in item.offsets or ():
                    pad = self.mm_tokens.get_token_id_by_modality(item.modality)
                    ids[first : last + 1] = [pad] * (last + 1 - first)
            family = family_for(self.hf_config, self._processor)
            if ids != list(input_ids) or items.TIMING in data or family.forgets_grids(mm_items):
                fix.ran()
                return family.positions(self, torch.tensor(ids, device="cpu"), [], data)
        return super().compute_mrope_positions(input_ids, mm_items)

    def shutdown(self) -> None:
        if self.fastpath:
            self.fastpath.close()
            self.fastpath = None
        super().shutdown()


class _ImageCache(_Base):
    """What SGLang's own cache of images calls for a miss."""

    def decode_media_snapshot(self, snapshot: Any, modality: object) -> object:
        if not (self.fastpath and (patch := _in_force(self))):
            return super().decode_media_snapshot(snapshot, modality)
        job = self.fastpath.job(self, Switches.around(patch), is_short_way=True, has_videos=False)
        with reading.decoding_an_image(Wanted("image", 0, None, None, Limits())):
            picture = images.decode(job, snapshot.data)
        job.switches.count(() if is_warm_up(snapshot.data) else picture.fixes)
        return picture

    def prepare_artifact_batch(self, entries: list[Any], **options: object) -> list[object]:
        if not (entries and isinstance(entries[0].media, images.Picture)):
            return super().prepare_artifact_batch(entries, **options)
        job = self.fastpath.job(self, Switches.around(_in_force(self)), is_short_way=True, has_videos=False)
        return short_way.artifacts(job, entries)
