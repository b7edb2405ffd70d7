"""Gets each item's bytes through SGLang's loader, under its permissions and limits."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote, urlparse

import numpy as np
import requests
import torch
from PIL import Image

from sglang_vl_fastpath.patcher.interfaces import load
from sglang_vl_fastpath.processor import data_urls, upstream
from sglang_vl_fastpath.processor.cache.sources import Source, identify
from sglang_vl_fastpath.processor.job import Job, Wanted
from sglang_vl_fastpath.processor.switches import Switches

_T = TypeVar("_T")
FrameList = list | tuple | np.ndarray | torch.Tensor  # a video that SGLang's loader passes on as it is

SHORTAGES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC)  # which are the server's own faults
_ALLOWING_FILES = "--allow-local-media-files and --allowed-local-media-paths say which it may"
# SGLang's own words may quote the input, so a client gets these in their place.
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


class UnusableImage(ValueError):
    """Its text is the cause, for the client."""


class Reader:
    """For one request. Equal bytes are held once, and a file is read once, however often it is named."""

    def __init__(self, job: Job) -> None:
        self._switches, self._needs_digests = job.switches, job.cache is not None
        self._contents: dict[str, object] = {}  # by their digest
        self._files: dict[str, Source] = {}

    def read(self, one: Wanted) -> Source:
        """Runs in a loader's thread."""
        if not isinstance(one.url, str | bytes):
            if not isinstance(one.url, Image.Image if one.kind == "image" else FrameList):
                raise failure(one, f"a {type(one.url).__name__} is no {one.kind}")
            return Source(None, one.url)
        with fetching(one, one.url):
            content = fetch(self._switches, one.kind, one.url)
        if not self._needs_digests:
            return Source(None, content) if isinstance(content, bytes) else Source(None, None, content)
        source = (isinstance(content, str) and self._files.get(content)) or identify(content)
        if source.digest and source.content is not None:
            source = source._replace(content=self._contents.setdefault(source.digest, source.content))
        return self._files.setdefault(content, source) if isinstance(content, str) else source


def fetch(switches: Switches, kind: str, url: str | bytes) -> bytes | str:
    """An item's bytes, or the path of a video."""
    return forgiving(switches, partial(_by_sglang, kind), url, url)


def forgiving(switches: Switches, read: Callable[[Any], _T], given: object, url: object) -> _T:
    """Looks at the base64 only once SGLang has refused it, so that a clean one costs nothing more."""
    try:
        return read(given)
    except (ValueError, OSError) as error:
        is_mendable = "loose_base64" in switches and "byte budget" not in str(error)
        if not is_mendable or (tidy := data_urls.tidied(url)) is None:
            raise
    switches.count(["loose_base64"])
    with upstream.own_budget():
        return read(tidy)


def _by_sglang(kind: str, url: str | bytes) -> bytes | str:
    if kind == "video":
        found = upstream.loaders()._normalize_video_input(url) or b""
        if isinstance(found, str):
            os.stat(found)  # SGLang 0.5 does not look whether a file:// URL names anything
        return found
    if isinstance(url, str) and url.startswith("file://"):
        url = unquote(urlparse(url).path)
    return upstream.loaders().get_image_bytes(url)


def options_of(given: object) -> object:
    """All that an item has beside its URL."""
    return load(upstream.ImageLoader).media_preprocess_kwargs(given, defaults={"detail": "auto"})


def failure(one: Wanted, cause: str) -> ValueError:
    return ValueError(
        f"An exception occurred while loading {one.kind.upper()} data at index {one.place}: {cause}."
    )


@contextlib.contextmanager
def fetching(one: Wanted, url: object) -> Iterator[None]:
    of_a_client: tuple[type[Exception], ...] = (*upstream.loaders().CLIENT_MEDIA_EXCEPTIONS, OSError)
    try:
        yield
    except of_a_client as error:
        if isinstance(error, OSError) and error.errno in SHORTAGES:
            raise
        raise failure(one, _why_not_fetched(error, url)) from None


def _why_not_fetched(error: BaseException, url: object) -> str:
    text = url if isinstance(url, str) else ""
    words = str(error)
    if text:  # a name must neither be quoted nor pass for a cause
        path = unquote(text[:1000].removeprefix("file://"))
        words = re.sub("|".join(map(re.escape, (text[:1000], text[:100], path, path[:100]))), "...", words)
    if text.startswith("data:") and "byte budget" not in words:
        return "its data URL does not hold valid base64"
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"it could not be downloaded (HTTP {error.response.status_code})"
    if isinstance(error, requests.Timeout):
        return _CAUSES["timed out"]
    if known := next((cause for phrase, cause in _CAUSES.items() if phrase in words.lower()), None):
        return known
    if isinstance(error, requests.RequestException):
        return f"it could not be downloaded ({type(error).__name__})"
    if isinstance(first := error.__cause__ or error, OSError) and first.strerror:
        return f"the file cannot be read ({first.strerror})"
    if not text:
        return "it is no image"
    if text.startswith(("http://", "https://")):
        return f"its URL cannot be used ({words[:200]})"
    return "it is not valid base64, and the server finds no such file"


@contextlib.contextmanager
def decoding_an_image(one: Wanted) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise failure(one, "it has more pixels than Pillow's limit against decompression bombs") from None
    except UnusableImage as error:
        raise failure(one, str(error)) from None
    except upstream.loaders().CLIENT_MEDIA_EXCEPTIONS as error:
        is_unknown = isinstance(error.__cause__ or error, Image.UnidentifiedImageError)
        cause = (
            "it is in no image format that the server knows" if is_unknown else "it is damaged or cut short"
        )
        raise failure(one, f"the image cannot be decoded: {cause}") from None
