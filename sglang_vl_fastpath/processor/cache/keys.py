"""The keys under which prepared media is cached: its bytes, all that shapes its result, and its tenant."""

from collections.abc import Sequence

from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.inputs import loading
from sglang_vl_fastpath.processor.inputs.digests import key_of
from sglang_vl_fastpath.processor.plan import Plan
from sglang_vl_fastpath.processor.types import LoadedMedia


def of_requests(ctx: RequestContext, loaded: Sequence[LoadedMedia]) -> list[str]:
    """Returns a key for each item, from what the client has asked for. These need no look into the file."""
    scopes = {kind: _scope(ctx, kind) for kind in {media.request.kind for media in loaded}}
    keys = []
    for media in loaded:
        request = media.request
        stocks_options = loading.stocks_options_of(request)
        keys.append(
            key_of(media.digest, scopes[request.kind], vars(request.options), stocks_options, request.page)
        )
    return keys


def of_frames(ctx: RequestContext, plan: Plan) -> str:
    """Returns a key for what the plan does to each frame that it takes."""
    shaping = (plan.source_hw, plan.flip_axis, plan.pre_resize, plan.size_hw, plan.seconds_per_grid)
    return key_of("frames", _scope(ctx, plan.kind), plan.processor_config.fingerprint, *shaping)


def _scope(ctx: RequestContext, kind: Kind) -> str:
    config = ctx.configs[kind]
    return key_of(
        kind,
        ctx.tenant,
        sorted(ctx.switches.fixes),
        config.processor_config.fingerprint,
        config.settings,
        ctx.placement.resize_devices[kind],
        "byte_pixels" in ctx.switches,
        # An item is kept with its identity, which depends on these two.
        ctx.identity_scheme.name,
        "early_prefill" in ctx.switches,
    )
