"""Our subclass of SGLang's multimodal processor, for the HTTP process and for an encoder server.

Read `processor.py` first, then `pipeline.py`, and look up `types.py`, `plan.py` and `context.py` as they
come. `setup.py` builds the contexts, `preparing.py` runs the decoding, `patchify.py` makes the tower's input,
and `layout.py` and `prompt.py` fill the placeholders.

    inputs/      a request's items and options, and their bytes
    models/      what differs between the families, such as which frames a video gets
    image/       probing, sizing and decoding an image
    video/       the same for a video
    cache/       the media cache in shared memory
    early/       prefilling a prompt's start while the rest is decoded
    workers/     threads, and admission by memory
    output/      the items' identities, and SGLang's result
    validation/  what gets a 400
    hooks/       where all this is put into SGLang. Only these files know the patcher
"""
