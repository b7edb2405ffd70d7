"""SGLang's routes: those that take no prompt, and for each of the others how a client sends it media."""

from sglang_vl_fastpath.testing.families import family_named

FAMILY = "qwen3_vl"
GENERATES, EMBEDS, RERANKS = "generates", "embeds", "reranks"

WITHOUT_A_PROMPT = """
    / /abort_request /add_external_corpus /api/show /api/tags /begin_weight_update /checkpoint/prepare
    /checkpoint/restore /checkpoint/status /close_session /configure_logging /continue_generation
    /destroy_weights_update_group /docs /docs/oauth2-redirect /dump_expert_distribution_record
    /end_weight_update /flush_cache /freeze_gc /get_hicache_l3_cache_layout /get_model_info
    /get_remote_instance_transfer_engine_info /get_server_info /get_weights_by_name /health /health_generate
    /hicache/storage-backend /hicache/storage-backend/clear /init_weights_send_group_for_remote_instance
    /init_weights_update_group /list_external_corpora /load_lora_adapter /load_lora_adapter_from_tensors
    /model_info /open_session /openapi.json /pause_generation /pd_role_switch /ping /plugin_weight_update
    /ready /redoc /release_memory_occupation /remote_instance_transfer_engine_info /remove_external_corpus
    /resume_memory_occupation /send_weights_to_remote_instance /server_info /set_internal_state
    /set_trace_level /slow_down /start_expert_distribution_record /start_profile
    /stop_expert_distribution_record /stop_profile /unified-cache/external-linker /unload_lora_adapter
    /update_weight_version /update_weights_from_disk /update_weights_from_distributed
    /update_weights_from_ipc /update_weights_from_tensor /v1/loads /v1/models /v1/models/{model:path}
    /v1/responses/{response_id} /v1/responses/{response_id}/cancel /weights_checker
    /is_scaling_elastic_ep /scale_elastic_ep
"""
# These read text or sound, and the model answers none of them about a picture.
WITHOUT_AN_ANSWER = """
    /detokenize /parse_function_call /separate_reasoning /tokenize /v1/audio/transcriptions /v1/detokenize
    /v1/messages/count_tokens /v1/realtime /v1/tokenize
"""


def prompt(kind):
    return family_named(FAMILY).prompt(int(kind == "image"), int(kind == "video"))


def part(kind, url):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def native(kind, url):
    return {"text": prompt(kind), f"{kind}_data": url}


def generate(kind, url):
    return native(kind, url) | {"sampling_params": {"max_new_tokens": 1}}


def chat(kind, url):
    return {"messages": user(part(kind, url)), "max_tokens": 1}


def anthropic(kind, url):
    return {"messages": user({"type": kind, "source": {"type": "url", "url": url}}), "max_tokens": 1}


def responses(kind, url):
    return {"input": user(part(kind, url)), "max_output_tokens": 3}


def vertex(kind, url):
    return {"instances": [native(kind, url)], "parameters": {"sampling_params": {"max_new_tokens": 1}}}


def decisions(kind, url):
    question = {"id": "a", "type": "score", "question": "How bright?", "levels": ["dark", "bright"]}
    return {
        "input": {"image": "only a word"},
        f"{kind}s": [url],
        "questions": [question, question | {"id": "b"}],
    }


def systemone(kind, url):
    question = {"type": "score", "instructions": "How bright?", "criteria": ["dark", "bright"]}
    return {"state": "A room", f"{kind}s": [url], "questions": {"a": question}}


def rerank(kind, url):
    return {"query": "a field", "documents": ["words alone", [part(kind, url)]], "return_documents": False}


# By the server that has the route, and its path: the body for one image or video
BODIES = {
    (GENERATES, "/generate"): generate,
    (GENERATES, "/v1/chat/completions"): chat,
    (GENERATES, "/invocations"): chat,
    (GENERATES, "/v1/responses"): responses,
    (GENERATES, "/v1/messages"): anthropic,
    (GENERATES, "/vertex_generate"): vertex,
    (GENERATES, "/v1/decisions"): decisions,
    (GENERATES, "/v1/systemone"): systemone,
    (GENERATES, "/v1/completions"): lambda kind, url: {"prompt": prompt(kind), f"{kind}_data": url},
    (GENERATES, "/v1/score"): lambda kind, url: {"query": "a", "items": ["b"], f"{kind}_data": url},
    (GENERATES, "/api/chat"): lambda kind, url: {
        "messages": [{"role": "user", "content": "?", f"{kind}s": [url]}]
    },
    (GENERATES, "/api/generate"): lambda kind, url: {"prompt": "?", f"{kind}s": [url]},
    (EMBEDS, "/v1/embeddings"): lambda kind, url: {"input": [{"text": "words alone"}, part(kind, url)]},
    (EMBEDS, "/v2/embed"): lambda kind, url: {"inputs": [{"content": [part(kind, url)]}]},
    (EMBEDS, "/encode"): native,
    (EMBEDS, "/classify"): native,
    (EMBEDS, "/v1/classify"): lambda kind, url: {"input": prompt(kind), f"{kind}_data": url},
    (EMBEDS, "/v1/rerank"): rerank,
    (RERANKS, "/v1/rerank"): rerank,
}
