"""The adapters of `media_cache`.

SGLang's own code still leads each request. A stand-in takes the place of media that is known, transformers
prepares only the rest, and the features are put into SGLang's items last.
"""
