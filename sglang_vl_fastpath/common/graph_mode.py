"""SGLang's own CUDA graphs for a tower, beside which neither our flow nor our slices run."""

from sglang_vl_fastpath.common import upstream
from sglang_vl_fastpath.patcher.interfaces import load


def is_in_vit_graph_mode(tower: object) -> bool:
    return bool(
        load(upstream.Environment).envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get() or vars(tower).get("enable_cg")
    )
