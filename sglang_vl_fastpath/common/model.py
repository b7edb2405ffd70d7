"""What a checkpoint is made of. Each patch's `models` decides from this alone whether the patch serves it."""

from typing import NamedTuple

ELSEWHERE = "it is for "  # starts a reason that is too plain to log: the patch is another family's


class Model(NamedTuple):
    """Classes by their names. Nothing here depends on a setting that the operator could change."""

    type: str
    classes: tuple[str, ...] = ()  # SGLang's model, and then its bases
    tower: str | None = None  # if it is one of our families' towers, or derives from one
    processor: str | None = None  # SGLang's, if it is one of our families'
    parts: tuple[str, ...] = ()  # transformers' whole, image and video processors, if they are known
    has_media: bool = True
    has_mrope: bool = True
    on_an_encoder: bool = False  # a server that has no language model
    has_encoders: bool = False  # a server that sends its media to those

    @property
    def whole(self) -> str | None:
        return next(iter(self.parts), None)
