"""Gets each item's bytes through SGLang's loader, under its permissions and limits."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote, urlparse

import requests
from PIL import Image

from sglang_vl_fastpath.common.media import Kind
from sglang_vl_fastpath.processor.context import RequestContext
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.inputs import data_urls, digests
from sglang_vl_fastpath.processor.switches import Switches
from sglang_vl_fastpath.processor.types import FrameList, LoadedMedia, MediaRequest
from sglang_vl_fastpath.processor.validation.errors import is_servers_fault, load_error

_T = TypeVar("_T")

# To digest and copy a larger file would cost more than to decode a range of it, so that is not cached.
_MOST_BYTES_TO_DIGEST_FOR_A_RANGE = 64 << 20
_ALLOWING_FILES = "--allow-local-media-files and --allowed-local-media-paths say which it may"
# By a phrase in SGLang's error. Its own words may quote the input, so a client gets these in their place.
_CAUSES = {
    "byte budget": "the request's media comes to more bytes than the server takes",
    "non-public": "its host is private, and the server has neither --allow-private-media-hosts "
    "nor that host in --allowed-media-domains",
    "domain is not allowed": "its host is not in the server's --allowed-media-domains",
    "could not resolve": "its host's name cannot be resolved",
    "timed out": "the download timed out. --media-url-timeout or REQUEST_TIMEOUT gives it longer",
    "exceeds": "it is larger than --media-url-max-file-size-mb allows",
    "files are not allowed": f"it is neither base64 nor a file that the server may read. {_ALLOWING_FILES}",
    "within allowed paths": f"it is not a file that the server may read. {_ALLOWING_FILES}",
    "access is disabled": "beside --allowed-media-domains, a file needs --allowed-local-media-paths",
    "no such file": "there is no such file",
    "not a regular file": "it is not a regular file",
}


class Loader:
    """Loads one request's items. With a cache, a URL's bytes or a file that it names twice are held once."""

    def __init__(self, ctx: RequestContext) -> None:
        self._ctx = ctx
        self._contents: dict[str, bytes] = {}  # by their digest
        self._files: dict[str, digests.FileDigest] = {}  # by their path

    def load(self, request: MediaRequest) -> LoadedMedia:
        """Returns the item's bytes, with their digest if there is a cache. Runs in a loader's thread."""
        url = request.url
        if not isinstance(url, str | bytes):
            decoded: Any = Image.Image if request.kind == "image" else FrameList
            if not isinstance(url, decoded):
                raise load_error(request, f"a {type(url).__name__} is no {request.kind}")
            return LoadedMedia(request, url)
        with naming_fetch_errors(request, url):
            fetched = fetch(self._ctx.switches, request.kind, url)
        if isinstance(fetched, str):
            return self._load_video_file(request, fetched)
        digest = digests.digest_bytes(fetched) if self._ctx.cache else None
        return LoadedMedia(request, self._contents.setdefault(digest, fetched) if digest else fetched, digest)

    def _load_video_file(self, request: MediaRequest, path: str) -> LoadedMedia:
        is_excerpt = request.options.has_range and os.path.getsize(path) > _MOST_BYTES_TO_DIGEST_FOR_A_RANGE
        if not self._ctx.cache or is_excerpt:
            return LoadedMedia(request, None, path=path)
        file = self._files.get(path) or self._files.setdefault(path, digests.digest_file(path))
        return LoadedMedia(request, file.content, file.digest, path, file.size)


def fetch(switches: Switches, kind: Kind, url: str | bytes) -> bytes | str:
    """Returns an item's bytes, or the path of a local video."""
    return read_leniently(switches, partial(_fetch_with_sglang, kind), url, url)


def read_leniently(switches: Switches, read: Callable[[Any], _T], sent: object, url: object) -> _T:
    """Returns `read(sent)`. Loose base64 is tidied only once SGLang has refused it, so a clean URL costs no
    more.
    """
    try:
        return read(sent)
    except (ValueError, OSError) as error:
        may_be_loose = "loose_base64" in switches and "byte budget" not in str(error)
        strict_url = data_urls.tidied(url) if may_be_loose else None
        if strict_url is None:
            raise
    switches.count_fast("loose_base64")
    with upstream.separate_media_budget():
        return read(strict_url)


def _fetch_with_sglang(kind: Kind, url: str | bytes) -> bytes | str:
    if kind == "video":
        fetched = upstream.loaders()._normalize_video_input(url) or b""
        if isinstance(fetched, str):
            os.stat(fetched)  # SGLang 0.5 does not look whether a file:// URL names anything
        return fetched
    if isinstance(url, str) and url.startswith("file://"):
        url = unquote(urlparse(url).path)
    return upstream.loaders().get_image_bytes(url)


def stocks_options_of(request: MediaRequest) -> dict[str, object]:
    """Returns all that SGLang reads of an item beside its URL."""
    return upstream.load(upstream.ImageLoader).media_preprocess_kwargs(
        request.sent, defaults={"detail": "auto"}
    )


def check_content_hash(request: MediaRequest, claim: object, digest: str) -> None:
    """Raises SGLang's error if the client has claimed another hash for the image."""
    if not claim:
        return
    claimed = upstream.load(upstream.ImageLoader).parse_content_hash(claim)
    if claimed != digest:
        raise ValueError(
            f"content hash mismatch for media_data[{request.index}]: expected {claimed}, got {digest}"
        )


@contextlib.contextmanager
def naming_fetch_errors(request: MediaRequest, url: object) -> Iterator[None]:
    """Turns a client's fault in SGLang's loader into a 400 that names the item and the cause."""
    clients_faults: tuple[type[Exception], ...] = (*upstream.loaders().CLIENT_MEDIA_EXCEPTIONS, OSError)
    try:
        yield
    except clients_faults as error:
        if isinstance(error, OSError) and error.errno and is_servers_fault(error):
            raise
        raise load_error(request, _cause_of(error, url if isinstance(url, str) else "")) from None


def _cause_of(error: Exception, url: str) -> str:
    words = str(error)
    if url:  # the URL must neither be quoted nor pass for a cause
        path = unquote(url[:1000].removeprefix("file://"))
        words = re.sub("|".join(map(re.escape, (url[:1000], url[:100], path, path[:100]))), "...", words)
    if url.startswith("data:") and "byte budget" not in words:
        return "its data URL does not hold valid base64"
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"it could not be downloaded (HTTP {error.response.status_code})"
    if isinstance(error, requests.Timeout):
        return _CAUSES["timed out"]
    for phrase, cause in _CAUSES.items():
        if phrase in words.lower():
            return cause
    if isinstance(error, requests.RequestException):
        return f"it could not be downloaded ({type(error).__name__})"
    first_error = error.__cause__ or error
    if isinstance(first_error, OSError) and first_error.strerror:
        return f"the file cannot be read ({first_error.strerror})"
    if not url:
        return "it is no image"
    if url.startswith(("http://", "https://")):
        return f"its URL cannot be used ({words[:200]})"
    return "it is not valid base64, and the server finds no such file"
