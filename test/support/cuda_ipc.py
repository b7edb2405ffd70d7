"""SGLang's CUDA IPC pool, whose thread polls the card on a timer for leases that have been returned."""

import time


def stop_polling(processor):
    """Call before counting the card's work, or a poll may be counted as a request's."""
    if pool := getattr(processor.sglang, "get_cuda_ipc_pool", lambda: None)():
        pool.shutdown()


def leases(processor):
    pool = getattr(processor.sglang, "cudaipc_mmfeature_pool", None)
    return pool.active_lease_count if pool else 0


def unreturned_leases(processor):
    """A returned lease is freed only at the next poll, so this waits for that."""
    deadline = time.monotonic() + 30
    while leases(processor) and time.monotonic() < deadline:
        time.sleep(0.05)
    return leases(processor)
