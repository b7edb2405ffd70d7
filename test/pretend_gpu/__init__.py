"""A simulated GPU, on which SGLang's real code takes its CUDA or ROCm branches. Only kernels are stand-ins.

It shows which code runs, and counts launches, copies and syncs. It shows nothing about time, streams or a
kernel's numerics. Under `tools/test`, PRETEND_GPU=h100 gives it to a process and to that one's children.
"""

import os

from pretend_gpu.cards import CARDS


def install(name):
    """Call before the first import of torch. As on a real host, an empty CUDA_VISIBLE_DEVICES hides it."""
    import wrapt

    card = CARDS[name]

    @wrapt.when_imported("torch")
    def _(_torch):
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            return
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        from pretend_gpu import device, graphs, kernels, media, runtime

        runtime.install(card)
        device.install()
        graphs.install()
        kernels.install()
        media.install()
