"""Our part in SGLang's artifact path, which it takes for a Qwen request that has images alone.

On that path SGLang reads and hashes images in a way of its own, which `ArtifactLoader` follows. Under
`--mm-preprocess-cache-size-mb` SGLang's cache also leads the request, and calls `ArtifactMethods` for each
miss.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from PIL import Image

from sglang_vl_fastpath.processor import patchify, setup
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.image import decode, metadata
from sglang_vl_fastpath.processor.inputs import data_urls, loading
from sglang_vl_fastpath.processor.inputs.fields import is_empty
from sglang_vl_fastpath.processor.inputs.warm_up import is_warm_up
from sglang_vl_fastpath.processor.output import identity, items
from sglang_vl_fastpath.processor.prompt import ParsedPrompt
from sglang_vl_fastpath.processor.types import LoadedMedia, MediaRequest, PlannedItem

if TYPE_CHECKING:
    SglangProcessor = Any  # the class that follows ours in the subclass's bases
else:
    SglangProcessor = object


class ArtifactLoader:
    """Reads one request's images as SGLang's artifact path does, and checks the hashes that the client
    claims.
    """

    def __init__(self, ctx: RequestContext) -> None:
        self._ctx = ctx
        self._processor = cast(upstream.Artifacts, ctx.sglang_processor)
        self._claims: list[str | None] = [None] * len(ctx.media["image"])
        claims = getattr(ctx.request, "mm_content_hashes", None)
        if claims is not None:
            sent = ctx.request.image_data
            if len(claims) != len(sent):
                raise ValueError(f"mm_content_hashes has {len(claims)} entries for {len(sent)} images.")
            self._claims = [claim for claim, image in zip(claims, sent) if not is_empty(image)]

    def load(self, request: MediaRequest) -> LoadedMedia:
        """Returns the image's bytes with their digest. Runs in a loader's thread."""
        with loading.naming_fetch_errors(request, request.url):
            snapshot = loading.read_leniently(self._ctx.switches, self._snapshot, request.sent, request.url)
        loading.check_content_hash(request, self._claims[request.index], snapshot.content_digest)
        # SGLang's digest of a Pillow image leaves out the tags that turn and stretch it.
        tags = metadata.read_header(snapshot.data) if isinstance(snapshot.data, Image.Image) else ""
        if "chat_prefix" in self._ctx.switches:  # a file then needs the digest that it has beside a video
            digest = snapshot.content_digest.rpartition(":")[2]
            return LoadedMedia(request, snapshot.data, f"{digest}{tags}")
        artifact_key = self._processor._artifact_key(snapshot.content_digest, request.sent)
        return LoadedMedia(request, snapshot.data, f"{artifact_key} {tags}", artifact_key=artifact_key)

    def _snapshot(self, sent: object) -> upstream.MediaSnapshot:
        try:
            return self._processor.snapshot_media_source(sent, self._processor.artifact_modality)
        except TypeError:  # the client has sent something that is no image
            raise ValueError from None


async def is_for_sglangs_cache(
    ctx: RequestContext, requests: Sequence[MediaRequest], parsed: ParsedPrompt
) -> bool:
    """Returns whether SGLang's cache is on and can serve the request, which no option or prompt
    fix shapes.
    """
    if not (ctx.is_artifact_path and ctx.sglang_processor.mm_preprocess_cache.enabled):
        return False
    if ctx.hashes_tenant or parsed.fixes or any(request.fixes for request in requests):
        return False
    has_loose_base64 = await ctx.workers.load(lambda: any(data_urls.tidied(item.url) for item in requests))
    return not has_loose_base64


class ArtifactMethods(SglangProcessor):
    """The two methods that SGLang's own cache calls for a miss, with our fixes and our kernels in them."""

    def decode_media_snapshot(self, snapshot: upstream.MediaSnapshot, modality: object) -> object:
        """Returns the decoded image with its plan, which SGLang hands on to `prepare_artifact_batch`."""
        switches = self.fastpath_switches() if self.fastpath else None
        if switches is None:
            return super().decode_media_snapshot(snapshot, modality)
        ctx = setup.artifact_context(self.fastpath, self, switches)
        media = LoadedMedia(MediaRequest("image", 0, None, None), snapshot.data)
        item = decode.decode_item(ctx, decode.probe_and_plan(ctx, "", media))
        if not is_warm_up(snapshot.data):
            switches.count_fast(*item.plan.fixes)
        return item

    def prepare_artifact_batch(
        self, entries: list[upstream.ArtifactInput], **options: object
    ) -> list[object]:
        """Returns SGLang's artifact for each of the decoded images."""
        if not (entries and isinstance(entries[0].media, PlannedItem)):
            return super().prepare_artifact_batch(entries, **options)
        ctx = setup.artifact_context(self.fastpath, self, self.fastpath_switches())
        decoded = [
            replace(entry.media, media=replace(entry.media.media, artifact_key=entry.artifact_key))
            for entry in entries
        ]
        make_artifact = upstream.load(upstream.QwenModule).QwenVLImagePreprocessArtifact
        return [
            make_artifact(
                entry.content_digest,
                entry.artifact_key,
                identity.artifact_hash(item),
                item.feature,
                items.model_specific_data(item),
            )
            for entry, item in zip(entries, patchify.patchify_images(ctx, decoded))
        ]
