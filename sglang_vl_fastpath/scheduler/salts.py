"""Keeps salts apart in the prefix cache where SGLang's request has no field for one, as when it embeds.

An item's hash has the salt too, but parts two prompts only from that item on.
"""

from sglang_vl_fastpath.common.item_marks import salt_of
from sglang_vl_fastpath.patcher.applied import AppliedPatch
from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import upstream
from sglang_vl_fastpath.scheduler.embedding import ranks


def attach_media(
    site: Site, self: upstream.NamespacedRequest, media: upstream.Inputs, *args: object, **kwargs: object
) -> object:
    """Adds the salt that the items carry to the request's `extra_key`, its namespace in the prefix cache."""
    salt = next(filter(None, map(salt_of, media.mm_items)), None)
    if salt and _may_engage(site.patch):
        self.extra_key = f"{self.extra_key}|{salt}" if self.extra_key else salt
    return site.original(self, media, *args, **kwargs)


def _may_engage(patch: AppliedPatch) -> bool:
    """A rank without the patch would match a longer prefix, and hang the rest."""
    # No setting can name this patch, so `+encode_once` stands for "every rank has the package".
    if ranks.are_known_to_have(patch.sibling("encode_once") or patch):
        return True
    patch.disable(
        "other ranks may lack it, so tenants share the text before an embedding's media in the prefix cache. "
        "If every rank has the package, add +encode_once to the setting",
        fatal=False,
    )
    return False
