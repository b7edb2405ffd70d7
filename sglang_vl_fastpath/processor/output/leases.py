"""The room that a result's features hold in SGLang's CUDA IPC pool."""

from sglang_vl_fastpath.processor.hooks import upstream


def discard(sglang_processor: upstream.Processor, output: upstream.Output) -> None:
    """Gives back the room in the CUDA IPC pool that a result holds, since it will never be sent."""
    proxy_class = upstream.load(upstream.CudaIpc).CudaIpcTensorTransportProxy
    for item in output.mm_items:
        for value in (item.feature, item.precomputed_embeddings):
            if isinstance(value, proxy_class):
                sglang_processor.cudaipc_mmfeature_pool.cancel_proxy(value)
