"""Keeps salts apart in the prefix cache where SGLang's request has no field for one, as when it embeds.

An item's hash has the salt too, but parts two prompts only from that item on.
"""

from sglang_vl_fastpath.common.item_marks import salt_of
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import upstream


def attach_media(
    site: Site, self: upstream.NamespacedRequest, media: upstream.Inputs, *args: object, **kwargs: object
) -> object:
    """Adds the salt that the items carry to the request's `extra_key`, its namespace in the prefix cache."""
    if salt := next(filter(None, map(salt_of, media.mm_items)), None):
        self.extra_key = f"{self.extra_key}|{salt}" if self.extra_key else salt
    return site.original(self, media, *args, **kwargs)
