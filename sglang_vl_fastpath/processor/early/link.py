"""Sends early requests to the scheduler, past the tokenizer manager's log and metrics."""

import inspect
import uuid
from collections.abc import Callable
from typing import Any

from sglang_vl_fastpath.common.item_marks import EarlyPrefillTerms
from sglang_vl_fastpath.processor.hooks import upstream
from sglang_vl_fastpath.processor.output import leases

# A request with one of these fields does not use the prefix cache as a plain one does.
_OWN_PREFIX_FIELDS = (
    "session_params",
    "session_id",
    "lora_path",
    "positional_embed_overrides",
    "return_hidden_states",
    "return_routed_experts",
    "return_indexer_topk",
    "token_indices_to_pool",
    "decision_layout",
    "kv_hints",
)
_UNKNOWN_TERMS = EarlyPrefillTerms("the schedulers are data-parallel, or were started by another process")


class SchedulerLink:
    """The processor's way to the scheduler, through SGLang's tokenizer manager."""

    def __init__(self, manager: upstream.Sending, terms: Callable[[], EarlyPrefillTerms | None]) -> None:
        self._manager = manager
        self._terms = terms  # the schedulers state them only after the manager has started

    @property
    def terms(self) -> EarlyPrefillTerms:
        return self._terms() or _UNKNOWN_TERMS

    def why_not(self, request: Any) -> str | None:
        """Returns why this request is to get no early prefill, or None."""
        if self.terms.why_not:
            return self.terms.why_not
        if self._manager.enable_trace:
            return "tracing would show the early requests"
        if not isinstance(request, upstream.load(upstream.Generations).GenerateReqInput):
            return "the request is for an embedding"
        if request.return_logprob and request.logprob_start_len not in (None, -1):
            return "the request asks for the logprobs of its prompt"
        if (request.sampling_params or {}).get("n", 1) != 1:
            return "the request asks for several answers"
        if name := next((name for name in _OWN_PREFIX_FIELDS if getattr(request, name, None)), None):
            return f"the request sets {name}"
        if any(state.obj.contains_mm_input() for state in self._unanswered(request)):
            return "other requests with media are waiting for their first token"
        return None

    def would_cut_off(self, ids: list[int]) -> bool:
        return self._manager.allow_auto_truncate and len(ids) >= self._manager.max_req_input_len

    def check_length(self, request: upstream.Request, ids: list[int]) -> None:
        """Raises the ValueError that SGLang would raise once the media is decoded."""
        validate: Callable[..., None] = self._manager._validate_one_request
        if "is_multimodal" in inspect.signature(validate).parameters:  # from 1.0 on
            validate(request, ids, is_multimodal=True)
        else:
            validate(request, ids)

    def has_room_for(self, request: upstream.Request) -> bool:
        """Returns whether an early request would be prefilled at once, and would keep nobody waiting."""
        states = self._manager.rid_to_state
        own = states.get(str(request.rid))
        if own is None or own.abort_sent or self._manager.is_pause or self.are_others_waiting(request):
            return False
        return len(states) <= self.terms.most_requests

    def are_others_waiting(self, request: upstream.Request) -> bool:
        return bool(self._unanswered(request))

    async def prefill(self, request: Any, build: Callable[[], upstream.Output]) -> int | None:
        """Prefills the prompt that `build` returns, as a part of `request`.

        Returns how many of its tokens the prefix cache had, or None if the scheduler has aborted it.
        """
        manager = self._manager
        early = upstream.load(upstream.Generations).GenerateReqInput(
            rid=_early_prefix(request) + uuid.uuid4().hex,
            input_ids=[0],  # `build` has the real ones
            sampling_params={"max_new_tokens": 0, "min_new_tokens": 0},
            extra_key=request.extra_key,
            cache_salt=request.cache_salt,
            priority=request.priority,
            http_worker_ipc=request.http_worker_ipc,
            log_metrics=False,
        )
        early.normalize_batch_and_arguments()
        manager._init_req_state(early)
        state = manager.rid_to_state[early.rid]
        try:
            await manager._send_one_request(self._tokenized(early, build()))
            if not state.dispatched:  # an abort of all requests has come first
                return None
            while not state.finished:
                await state.event.wait()
                state.event.clear()
        finally:
            if not state.dispatched:
                manager.rid_to_state.pop(early.rid, None)
            elif not state.finished:  # `abort_request` would count this in SGLang's metrics
                manager._dispatch_to_scheduler(upstream.load(upstream.Generations).AbortReq(rid=early.rid))
        meta_info = state.out_list[-1]["meta_info"]
        return None if meta_info["finish_reason"]["type"] == "abort" else meta_info["cached_tokens"]

    def _tokenized(self, early: upstream.Request, output: upstream.Output) -> object:
        """Returns the request as it is sent.

        From then on SGLang answers for its room in the CUDA IPC pool.
        """
        processor = self._manager.mm_processor
        try:
            if hasattr(processor, "finalize_cache_identities"):  # from 1.0 on
                processor.finalize_cache_identities(output)
            return self._manager._create_tokenized_object(early, "", output.input_ids, None, output)
        except BaseException:
            leases.discard(processor, output)
            raise

    def _unanswered(self, request: upstream.Request) -> list[upstream.RequestState]:
        """Returns the states of the other requests that have no token yet. Its own early one is no other."""
        prefix = _early_prefix(request)
        return [
            state
            for rid, state in self._manager.rid_to_state.items()
            if rid != request.rid
            and not str(rid).startswith(prefix)
            and not state.time_stats.first_token_time
        ]


def _early_prefix(request: upstream.Request) -> str:
    """Returns how the ids of its early requests start. An abort of the request finds them by that."""
    return f"{request.rid}-early-"
