"""Stand-ins for the HTTP process's GPU work: nvJPEG, NVDEC, the resize and hash kernels, and CUDA IPC."""

import ctypes
import hashlib
import os
from types import SimpleNamespace

import torch
from torchvision.transforms.v2.functional import resize
from wrapt import when_imported

from pretend_gpu.device import kernel

NO_NVCUVID = "PRETEND_NO_NVCUVID"


def resize_rgb(image, height, width, *, filter, reference, pad, lut, patches, out):
    patch, merge, temporal = patches
    assert reference == "torchvision" and pad == (0, 0)
    planes = resize(image.permute(2, 0, 1), [height, width], {"bilinear": 2, "bicubic": 3}[filter])
    values = planes if lut is None else lut.gather(1, planes.flatten(1).long())
    assert out.dtype == values.dtype
    values = values.reshape(3, -1, merge, patch, width // patch // merge, merge, patch)
    steps = values[None].expand(temporal, *values.shape)
    out.copy_(steps.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(out.shape))


def digests(tensors):
    return [hashlib.sha256(t.contiguous().view(-1).view(torch.uint8).numpy()).digest() for t in tensors]


def _resize_with_a_host_table(*args, lut, **options):
    return kernel(resize_rgb)(*args, lut=None if lut is None else lut.cuda(), **options)


def _write_word(device, address, value, transport):
    ctypes.c_int32.from_address(address).value = value


def _wait_for_word(device, address, value, transport):
    assert ctypes.c_int32.from_address(address).value >= value, "a real stream would wait for good"


def _decode_packets_on_the_cpu(module):
    make_decoder = module.VideoStream.make_decoder
    module.VideoStream.make_decoder = lambda self, device, **options: make_decoder(self, "cpu", **options)

    class ColorConverter(module.ColorConverter):
        def __init__(self, device):
            super().__init__("cpu")
            self.target = device

        def convert(self, frame):
            pixels = super().convert(frame).data
            if self.target != "cpu" and not os.environ.get(NO_NVCUVID):  # as in `VideoDecoder` below
                pixels = pixels ^ 2
            return SimpleNamespace(data=pixels.to(self.target))

    module.ColorConverter = ColorConverter


def install():
    torch.UntypedStorage._share_cuda_ = lambda storage: (0, storage.data_ptr())

    @when_imported("torchcodec.decoders")
    def _(module):
        class VideoDecoder(module.VideoDecoder):
            def __init__(self, source, device="cpu", **options):
                if device != "cpu" and torch.version.hip:
                    raise RuntimeError("Unsupported device")
                super().__init__(source, **options)
                self.target, self.fallback = device, ""
                if device != "cpu" and os.environ.get(NO_NVCUVID):  # and still it gives CUDA tensors
                    self.fallback = "Falling back due to: NVcuvid unavailable"

            cpu_fallback = property(lambda self: self.fallback)

            def get_frames_at(self, indices):
                frames = super().get_frames_at(indices).data
                if self.target != "cpu" and not self.fallback:  # NVDEC converts colours otherwise
                    frames = frames ^ 2
                return SimpleNamespace(data=frames.to(self.target))

        module.VideoDecoder = VideoDecoder
        if hasattr(module, "Demuxer"):
            _decode_packets_on_the_cpu(module)
        if decode := getattr(module, "decode_jpeg", None):
            module.decode_jpeg = lambda data, device="cpu", **options: decode(data, **options).to(device)

    @when_imported("torchvision.io")  # SGLang 0.5's nvJPEG
    def _(module):
        decode = module.decode_jpeg
        module.decode_jpeg = lambda data, device="cpu", **options: decode(data, **options).to(device)

    @when_imported("sglang.kernels.ops.memory.gpu_tensor_hash")  # and its hash
    def _(module):
        module.gpu_tensor_hash = lambda tensor: int.from_bytes(kernel(digests)([tensor])[0][:8])

    @when_imported("sglang.srt.multimodal.exact_gpu_image_preprocess")
    def _(module):
        module.get_kernel = {"mm.resize_rgb": _resize_with_a_host_table}.__getitem__

    @when_imported("sglang.srt.multimodal.cache.digest")
    def _(module):
        module.get_kernel = {"memory.gpu_tensors_blake3": kernel(digests)}.__getitem__

    @when_imported("sglang.srt.multimodal.transport.memory_pool")
    def _(module):
        module.stream_write_value32, module.stream_wait_value32 = _write_word, _wait_for_word
