"""Carries a request's own limits through the places where SGLang would lose them before our processor."""

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.processor import upstream
from sglang_vl_fastpath.processor.cache.sources import key_of
from sglang_vl_fastpath.processor.limits import FIELDS, for_all, of_one, own_options, picked

TENANT = "fastpath_tenant"  # among the options of an item that goes to an encoder server


def tenant_of(request: upstream.Request) -> object:
    """What keeps clients' cached media apart. An embedding request has neither field."""
    return [getattr(request, name, None) for name in ("cache_salt", "extra_key")]


def pass_to_each_prompt(site: Site, self: upstream.Request, i: int) -> object:
    """Stock loses these when it splits a batch, or a request for several samples."""
    one = site.original(self, i)
    for name in FIELDS.values():
        if getattr(one, name, None) is None and getattr(self, name, None):
            setattr(one, name, getattr(self, name))
    return one


def pass_to_an_encoder(site: Site, self: object, request_obj: upstream.Request) -> object:
    """An encoder server gets only each item's own options. Its cache must also know whose item that is."""
    entries = site.original(self, request_obj)
    for kind in () if site.patch.idle else FIELDS:
        some = [entry for entry in entries if entry["modality"].name.lower() == kind]
        for place, entry in enumerate(some):
            if site.patch.sibling("request_options"):
                entry |= of_one(for_all(request_obj, kind), place, len(some)) | picked(
                    own_options(entry), kind
                )
            if site.patch.sibling("media_cache"):
                entry[TENANT] = key_of("tenant", tenant_of(request_obj))
    return entries
