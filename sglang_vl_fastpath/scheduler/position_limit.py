"""Ends an answer at the model's last position. SGLang bounds only a request's tokens.

Positions run ahead of the tokens after a long video. Only the scheduler knows a session's earlier turns.
"""

from sglang_vl_fastpath.patcher.sites import Site
from sglang_vl_fastpath.scheduler import upstream

_DRAFTS = 64  # speculative decoding looks past an answer's last token


def limit(site: Site, self: upstream.Limiting, req: upstream.LimitedRequest) -> None:
    """Lowers the request's `max_new_tokens` to the positions that are left, or aborts it if none are."""
    site.original(self, req)
    media = req.multimodal_inputs
    if media is None or media.mrope_position_delta is None:
        return
    ahead = int(media.mrope_position_delta.max())
    if ahead <= 0:
        return
    most = max(self.model_config.hf_text_config.max_position_embeddings, self.model_config.context_len)
    needed, sampling = len(req.origin_input_ids) + ahead, req.sampling_params
    room = most - needed - _DRAFTS
    if room < 1:
        req.set_finish_with_abort(
            f"The prompt needs {needed} positions, which leaves none of the model's {most} for an answer. "
            "A video takes some for each second, so send a shorter one, or start a new session."
        )
    sampling.max_new_tokens = min(sampling.max_new_tokens, max(room, 0))
    sampling.min_new_tokens = min(sampling.min_new_tokens, sampling.max_new_tokens)
