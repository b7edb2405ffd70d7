"""SGLang takes `<image>` for a Qwen placeholder, also where a user has merely written it."""

from typing import Any

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.patches.fixes.call import CALL, Call

_TAG = "<image>"


def correct_prompt(call: Call) -> None:
    tokens = call.owner.mm_tokens
    if (
        not isinstance(call.prompt, str)
        or _TAG not in call.prompt
        or not tokens.image_token_regex.match(_TAG)
    ):
        return
    marks, images = _marks(tokens, call.prompt), len(call.media["image"])
    if marks == images:
        # The short way would be in vain, except that it alone checks the hashes.
        if call.goes_image_by_image and not call.claims_hashes and call.patch.corrects("image_tag"):
            call.take_the_general_way()  # and on through `load_despite_the_tag`
    # Stock's general way counts the tag as a placeholder, and then leaves the image out.
    elif (
        marks + call.prompt.count(_TAG) == images
        and not call.goes_image_by_image
        and call.patch.corrects("image_tag")
    ):
        call.prompt = call.prompt.replace(_TAG, tokens.image_token)


async def load_despite_the_tag(site: Site, self: Any, *args: object, **options: Any) -> object:
    """Around the loader that SGLang uses when the placeholders and the media differ in number."""
    if (call := CALL.get()) is None or args or _TAG not in options["prompt"]:
        return await site.original(self, *args, **options)
    prompt, tokens = options["prompt"], options["multimodal_tokens"]
    counts = _marks(tokens, prompt), prompt.count(tokens.video_token)
    if counts != tuple(map(len, call.media.values())) or not call.patch.corrects("image_tag"):
        return await site.original(self, **options)
    return await self.fast_load_mm_data(**options)


def _marks(tokens: Any, prompt: str) -> int:
    return sum(mark != _TAG for mark in tokens.image_token_regex.findall(prompt))
