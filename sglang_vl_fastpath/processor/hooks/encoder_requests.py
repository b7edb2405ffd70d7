"""Has a language server tell its encoder servers each item's options and tenant.

Stock sends only the item.
"""

from sglang_vl_fastpath.common.media import KINDS
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.inputs import fields
from sglang_vl_fastpath.processor.inputs.digests import key_of

TENANT = "fastpath_tenant"  # the key under which an item says whose it is, for the encoder's cache


def extract_items(site: Site, self: object, request_obj: upstream.Request) -> object:
    """Returns the request's items as they are sent to an encoder server."""
    entries = site.original(self, request_obj)
    if site.patch.idle:  # the model is not one of ours
        return entries
    for kind in KINDS:
        of_the_kind = [entry for entry in entries if entry["modality"].name.lower() == kind]
        shared = fields.shared_options(request_obj, kind)
        for index, entry in enumerate(of_the_kind):
            if site.patch.sibling("request_options"):
                own = fields.pick_options(fields.own_fields(entry), kind)
                entry |= fields.options_at(shared, index, len(of_the_kind)) | own
            if site.patch.sibling("media_cache"):
                entry[TENANT] = key_of("tenant", fields.tenant_of(request_obj))
    return entries
