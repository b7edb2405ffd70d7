"""A request's path after the processor, in this process: the transport, and the scheduler's embedding."""

import importlib
import pickle
from array import array
from types import SimpleNamespace
from typing import Any

import torch

from sglang_vl_fastpath.testing import parts

Chunk = tuple[list[int], Any, int, int]  # a request's ids and media, and the start and stop of its tokens


def build_model(processor: parts.Processor) -> Any:
    """SGLang's whole model, with seeded weights, and the step that follows their loading."""
    from sglang.srt.model_executor.model_runner_components import load_model_utils

    family = processor.family
    module = (family.type_name or family.name).replace("qwen3_5_moe", "qwen3_5")
    model_class = getattr(importlib.import_module(f"sglang.srt.models.{module}"), family.architecture)
    model = parts.build_seeded(model_class, processor.config.hf_config, torch.bfloat16)
    load_model_utils.maybe_precompile_model_kernels_after_loading(model, model.visual.device.type)
    return model


def deliver(processor: parts.Processor, output: Any) -> tuple[list[int], Any]:
    """What the scheduler holds once the processor's `output` has travelled to it."""
    from sglang.srt.managers import mm_utils

    processor.finalize(output)
    _open_own_pool(getattr(processor.sglang, "cudaipc_mmfeature_pool", None))
    mm_utils.wrap_shm_features(SimpleNamespace(mm_inputs=output))
    received = pickle.loads(pickle.dumps(output))
    for item in received.mm_items:
        item.feature = mm_utils._unwrap_tensor_or_list(item.feature)
        item.precomputed_embeddings = mm_utils._unwrap_tensor_or_list(item.precomputed_embeddings)
    inputs = mm_utils.MultimodalInputs.from_processor_output(received)
    padding = mm_utils.MultiModalityDataPaddingPatternMultimodalTokens()
    return list(padding.pad_input_tokens(array("q", received.input_ids), inputs)), inputs


def _open_own_pool(pool: Any) -> None:
    """CUDA does not let a process open its own IPC handle, so the receiver finds the pool already open."""
    from sglang.srt.multimodal.transport import cuda_ipc

    if pool is not None:
        key = cuda_ipc._normalize_pool_cache_key(pool._pool_ipc_handle, 0)
        cuda_ipc._pool_handle_cache_set(key, pool.memory_pool.untyped_storage())


def embed(model: Any, *chunks: Chunk) -> torch.Tensor:
    """The language model's input for one batch."""
    from sglang.srt.managers import mm_utils

    ids = [token for tokens, _, start, stop in chunks for token in tokens[start:stop]]
    embeddings, more = mm_utils.embed_mm_inputs(
        mm_inputs_list=[inputs for _, inputs, _, _ in chunks],
        extend_prefix_lens=[start for _, _, start, _ in chunks],
        extend_seq_lens=[len(tokens[start:stop]) for tokens, _, start, stop in chunks],
        input_ids=torch.tensor(ids).to(model.visual.device),
        input_embedding=model.get_input_embeddings(),
        multimodal_model=model,
        use_deepstack=getattr(model, "use_deepstack", {}),
    )
    return torch.cat([embeddings, *more.values()], dim=1)
