"""The errors that tell a client's fault from the server's."""

import contextlib
import errno
from collections.abc import Iterator

import torch
from PIL import Image

from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.types import MediaRequest

ROW = "fastpath_row"  # the attribute in which a row of a batch has its number

_SHORTAGES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC)
# A library's error with one of these phrases is about the server.
_SERVERS_PHRASES = (
    "CUDA",
    "HIP error",
    "Failed to create",
    "libtorchcodec",
    "out of memory",
    "allocate memory",
    "start new thread",
)


class UnusableImage(ValueError):
    """An image that we refuse for a cause of its own, which its text gives."""


class SeveralPages(UnusableImage):
    """A TIFF with several pages, where only one picture fits."""


class VideoDecodeError(RuntimeError):
    """A decoder has failed on a video. The family's `_checks` patch makes that a 400."""


def load_error(request: MediaRequest, cause: str, error_class: type[ValueError] = ValueError) -> ValueError:
    """Returns the error for an item that cannot be read. It starts as SGLang's own does."""
    return error_class(
        f"An exception occurred while loading {request.kind.upper()} data at index {request.index}: {cause}."
    )


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, and then each one that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_servers_fault(error: BaseException) -> bool:
    """Returns whether the error comes from a shortage, a missing library or the GPU, and so
    must stay a 500.
    """
    for cause in causes_of(error):
        if isinstance(cause, MemoryError | ImportError | torch.OutOfMemoryError):
            return True
        if isinstance(cause, OSError) and cause.errno:
            if cause.errno in _SHORTAGES:
                return True
        elif any(phrase in str(cause) for phrase in _SERVERS_PHRASES):
            return True
    return False


@contextlib.contextmanager
def naming_image_errors(request: MediaRequest) -> Iterator[None]:
    """Turns a failure to open or decode an image into a 400 that names the item and the cause."""
    try:
        yield
    except Image.DecompressionBombError:
        raise load_error(
            request, "it has more pixels than Pillow's limit against decompression bombs"
        ) from None
    except UnusableImage as error:
        raise load_error(request, str(error), type(error)) from None
    except upstream.loaders().CLIENT_MEDIA_EXCEPTIONS as error:
        cause = "it is damaged or cut short"
        if isinstance(error.__cause__ or error, Image.UnidentifiedImageError):
            cause = "it is in no image format that the server knows"
        raise load_error(request, f"the image cannot be decoded: {cause}") from None


@contextlib.contextmanager
def naming_decoder_errors() -> Iterator[None]:
    """Turns whatever a video's decoder raises into a VideoDecodeError, unless the fault is the server's."""
    try:
        yield
    except ValueError:
        raise
    except Exception as error:
        if is_servers_fault(error):
            raise
        raise VideoDecodeError(str(error)) from error


@contextlib.contextmanager
def naming_the_row(request: upstream.Request) -> Iterator[None]:
    """Adds to a refusal which row of a batch it is for."""
    try:
        yield
    except ValueError as error:
        row = getattr(request, ROW, None)
        if row is None:
            raise
        raise ValueError(f"Row {row} of the batch: {error}") from error
