"""What a checkpoint is made of. Each patch's `models` decides from this alone whether the patch serves it."""

from typing import NamedTuple

ELSEWHERE = "it is for "  # starts a reason that is too plain to log: the patch is another family's


class Model(NamedTuple):
    """Classes by their names. Nothing here depends on a setting that the operator could change."""

    type: str
    classes: tuple[str, ...] = ()  # SGLang's model, and then its bases
    tower: str | None = None  # if it is one of our families' towers, or derives from one
    processor: str | None = None  # SGLang's, if it is one of our families'
    hf_classes: tuple[str, ...] = ()  # transformers' processor and its image and video processors, if known
    has_media: bool = True
    has_mrope: bool = True
    on_an_encoder: bool = False  # a server that has no language model
    has_encoders: bool = False  # a server that sends its media to those

    @property
    def hf_processor(self) -> str | None:
        return next(iter(self.hf_classes), None)
