"""Finds out which classes a model really uses."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sglang_vl_fastpath.common import upstream
from sglang_vl_fastpath.common.families import PROCESSORS, TOWERS, ProcessorFamily
from sglang_vl_fastpath.common.model import Model
from sglang_vl_fastpath.patcher.interfaces import load

_REGISTRY = "sglang.srt.models.registry"
_TOWER_CLASSES = {family.tower_class for family in TOWERS.values()}


def describe(model_config: Any, sglang_processor: object) -> Model:
    """`sglang_processor` is SGLang's processor for the model, or None in a process that has none."""
    if not model_config.is_multimodal:  # whose HTTP process would otherwise never import SGLang's models
        return Model(
            model_config.hf_config.model_type, has_media=False, has_mrope=model_config.model_is_mrope
        )
    model_class = _model_class(model_config)
    return of_processor(model_config.hf_config, sglang_processor)._replace(
        classes=tuple(base.__name__ for base in model_class.__mro__),
        tower=next(_towers(model_class), None),
        has_mrope=model_config.model_is_mrope,
    )


def of_processor(hf_config: Any, sglang_processor: Any) -> Model:
    """Just what the patches of the HTTP process ask about."""
    kind = load(upstream.Context).get_disagg()
    model = Model(hf_config.model_type, on_an_encoder=kind.encoder_only, has_encoders=kind.language_only)
    family = processor_family(hf_config.architectures)
    if family is None:
        return model
    model = model._replace(processor=family.processor_class)
    # An encoder server has one only from us, and a token-space processor has none.
    hf_processor = getattr(sglang_processor, "_processor", None) or getattr(
        sglang_processor, "fastpath_hf_processor", None
    )
    if hf_processor is None:
        return model
    parts = (
        hf_processor,
        getattr(hf_processor, "image_processor", None),
        getattr(hf_processor, "video_processor", None),
    )
    return model._replace(hf_classes=tuple(type(part).__name__.removeprefix("ExactGpu") for part in parts))


def processor_family(architectures: Sequence[str]) -> ProcessorFamily | None:
    for family in PROCESSORS:
        if any(model.__name__ in architectures for model in pkgutil.resolve_name(family.processor).models):
            return family
    return None


def _model_class(model_config: Any) -> type:
    """SGLang's registry imports every model that there is, so it is not loaded just for one of ours."""
    names = model_config.hf_config.architectures
    if (
        _REGISTRY not in sys.modules
        and model_config.model_impl != "transformers"
        and (family := processor_family(names))
    ):
        return next(one for one in pkgutil.resolve_name(family.processor).models if one.__name__ in names)
    return load(upstream.Architectures).get_model_architecture(model_config)[0]


def _towers(model_class: type, depth: int = 2) -> Iterator[str]:
    """Those that its constructors name, the subclass's first. Only a scheduler could build it and look."""
    for base in model_class.__mro__:
        if not inspect.isfunction(build := vars(base).get("__init__")):
            continue
        build = inspect.unwrap(build)
        named = [*map(build.__globals__.get, build.__code__.co_names), *(build.__defaults__ or ())]
        modules = [one for one in named if isinstance(one, type) and issubclass(one, torch.nn.Module)]
        yield from (one.__name__ for one in modules if _TOWER_CLASSES & {b.__name__ for b in one.__mro__})
        for inner in modules if depth > 1 else ():
            yield from _towers(inner, depth - 1) if inner not in model_class.__mro__ else ()
