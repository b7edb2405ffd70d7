"""Probes, samples and decodes a video. Read the files in the pipeline's order:

1. `probe.py` opens a file, and `frames.py` a list of frames. Each returns a `VideoHandle`.
2. `sampling.py` asks the model's family which frames to take, and at which size.
3. `decode.py` decodes those frames through `stream.py`, with the decoders that `decoders.py` chooses.

`skipping.py` leaves out the frames that `references.py` finds unneeded. `steps.py` splits a list of frames.
`container.py` and `packets.py` read what torchcodec does not tell. `sequential.py` and `webp.py` decode the
files in which it cannot seek or that it cannot read. `decode_device.py` logs whether a GPU decodes.
"""
