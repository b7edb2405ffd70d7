"""Makes a `MediaRequest` of each of a request's images and videos."""

from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor.context import IdentityScheme, RequestContext
from sglang_vl_fastpath.processor.inputs import data_urls, fields, frame_metadata, options
from sglang_vl_fastpath.processor.types import MediaRequest


def media_requests(ctx: RequestContext, kind: Kind) -> list[MediaRequest]:
    """Returns the request's items of one kind, each with the request's options and, over those, its own."""
    items = ctx.media[kind]
    shared = fields.shared_options(ctx.request, kind)
    requests = []
    for index, sent in enumerate(items):
        normalized: options.SentOptions = {}
        if "request_options" in ctx.switches:
            if kind == "video" and "frame_lists" in ctx.switches:
                sent = frame_metadata.as_item(sent)
            own = fields.pick_options(fields.own_fields(sent), kind)
            merged = fields.options_at(shared, index, len(items)) | own
            normalized = options.normalize(ctx.configs[kind].processor_config, merged)
        requests.append(_media_request(ctx, kind, index, sent, normalized))
    return requests


def _media_request(
    ctx: RequestContext, kind: Kind, index: int, sent: object, normalized: options.SentOptions
) -> MediaRequest:
    url = fields.url_of(sent)
    if isinstance(sent, dict) and not normalized and not _stock_takes_dicts(ctx, kind):
        url = sent  # the loader refuses it, as stock's does
    if kind == "video" and "frame_lists" in ctx.switches:
        url = data_urls.jpeg_frames(url) or url
    followed_by_stock = ctx.family.options_that_stock_follows(url, normalized)
    if normalized.keys() <= followed_by_stock.intersection(fields.own_fields(sent)):
        return MediaRequest(kind, index, sent, url)
    return MediaRequest(kind, index, sent, url, options.validate(normalized), frozenset({"request_options"}))


def _stock_takes_dicts(ctx: RequestContext, kind: Kind) -> bool:
    is_on_an_encoder = ctx.identity_scheme is IdentityScheme.NONE
    return is_on_an_encoder or ctx.is_artifact_path or kind in ctx.family.stock_takes_dicts_for
