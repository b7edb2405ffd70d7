"""Stock hands `--mm-process-config` to GLM's processor, which raises on the limits that Qwen's takes."""

import copy
import math

from sglang_vl_fastpath.patches.fixes.call import Call, Options
from sglang_vl_fastpath.patches.fixes.image_limits import servers_bounds

_PIXELS = ("min_pixels", "max_pixels")
_KEYS = {"image": _PIXELS, "video": (*_PIXELS, "total_pixels", "nframes")}


def correct(call: Call) -> None:
    """Gives the request a processor whose settings GLM's can take."""
    configs = {kind: getattr(call.owner, f"{kind}_config") or {} for kind in _KEYS}
    unknown = [
        key for kind, keys in _KEYS.items() if call.media[kind] for key in keys if key in configs[kind]
    ]
    if not call.is_glm or not unknown:
        return
    if not call.patch.corrects("glm_server_limits"):
        call.hint = f"This model takes no {unknown[0]} in --mm-process-config without +glm_server_limits."
        return
    if bind := getattr(call.owner, "_bind_cache_namespaces", None):
        bind([])  # SGLang 1.0 makes its fingerprint on first use, and the copy must have the same
    call.owner = copy.copy(call.owner)
    for kind, keys in _KEYS.items():
        setattr(call.owner, f"{kind}_config", {k: v for k, v in configs[kind].items() if k not in keys})
    if configs["image"].keys() & _PIXELS:
        pixels = call.processor.image_processor
        frames = pixels.temporal_patch_size  # its `size` counts an image twice
        least, most = (int(frames * one) for one in servers_bounds(pixels, configs["image"], frames))
        call.owner.image_config["size"] = {"shortest_edge": min(least, most), "longest_edge": most}
    call.servers_options = {key: value for key in _KEYS["video"] if (value := configs["video"].get(key))}


def beside(call: Call, options: Options) -> Options:
    """A video's options with the server's, of which the lower limit holds."""
    lowest = {key: min(value, options.get(key, math.inf)) for key, value in call.servers_options.items()}
    return options | lowest | {key: options[key] for key in options.keys() & {"min_pixels"}}
