"""SGLang's shorter way for a Qwen request with images alone, which reads and names them otherwise."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from PIL import Image

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import (
    data_urls,
    identity,
    image_files,
    images,
    items,
    making,
    reading,
    upstream,
)
from sglang_vl_fastpath.processor.cache.sources import Source
from sglang_vl_fastpath.processor.call import Call
from sglang_vl_fastpath.processor.job import Job, Wanted
from sglang_vl_fastpath.processor.limits import Limits, is_empty
from sglang_vl_fastpath.processor.prompt import Prompt


def reader(call: Call) -> Callable[[Wanted], Source]:
    owner = cast(upstream.Artifacts, call.owner)
    claims = getattr(call.request, "mm_content_hashes", None)
    if claims is not None:
        sent = call.request.image_data
        if len(claims) != len(sent):
            raise ValueError(f"mm_content_hashes has {len(claims)} entries for {len(sent)} images.")
        claims = [claim for claim, image in zip(claims, sent) if not is_empty(image)]

    def take_a_snapshot(given: object) -> Any:
        return owner.snapshot_media_source(given, owner.artifact_modality)

    def read(one: Wanted) -> Source:
        with reading.fetching(one, one.url):
            try:
                snapshot = reading.forgiving(call.switches, take_a_snapshot, one.given, one.url)
            except TypeError:
                raise ValueError from None
        check_the_claim(one, claims and claims[one.place], snapshot.content_digest)
        if "chat_prefix" in call.switches:  # a file then has the digest that it has beside a video
            digest = snapshot.content_digest.rpartition(":")[2]
            return Source(f"{digest}{_tags(snapshot.data)}", snapshot.data)
        name = owner._artifact_key(snapshot.content_digest, one.given)
        return Source(f"{name} {_tags(snapshot.data)}", snapshot.data, name=name)

    return read


def check_the_claim(one: Wanted, claim: object, digest: str) -> None:
    if claim and (claimed := load(upstream.ImageLoader).parse_content_hash(claim)) != digest:
        raise ValueError(
            f"content hash mismatch for media_data[{one.place}]: expected {claimed}, got {digest}"
        )


def _tags(image: object) -> object:
    """The digest of a Pillow image leaves out what turns and stretches it. That of a file covers all."""
    return image_files.header_of(image) if isinstance(image, Image.Image) else ""


async def is_for_sglangs_cache(call: Call, job: Job, wanted: Sequence[Wanted], prompt: Prompt) -> bool:
    """Under `--mm-preprocess-cache-size-mb` that leads the request, and calls back for each miss."""
    is_on = call.is_short_way and call.owner.mm_preprocess_cache.enabled
    if not is_on or prompt.fixes or any(one.fixes for one in wanted):
        return False
    return not await job.workers.load(lambda: any(data_urls.tidied(one.url) for one in wanted))


def artifacts(job: Job, entries: Sequence[Any]) -> list[object]:
    """For SGLang's misses, whose media `images.decode` has made."""
    form = job.rules["image"].form
    tasks = [
        making.Task(
            one.artifact_key,
            Source(None, None, name=one.artifact_key),
            one.media,
            images.plan(form, one.media, Limits()),
            is_as_digested=True,
        )
        for one in entries
    ]
    made = making.of_images(job, tasks)
    return [
        load(upstream.QwenModule).QwenVLImagePreprocessArtifact(
            one.content_digest,
            one.artifact_key,
            identity.named_hash(entry),
            entry.feature,
            items.data_of(entry.parts),
        )
        for one, entry in zip(entries, made)
    ]
