"""The comparisons with stock that `verify` runs. Each raises AssertionError on a mismatch."""

import asyncio
import contextlib
import os
import pickle
import random
import subprocess
import sys
from collections.abc import Callable, Container, Sequence
from functools import partial
from importlib import resources
from typing import Any

import torch

from sglang_vl_fastpath.commands.verify import scheduler_checks, tower_checks
from sglang_vl_fastpath.commands.verify.patched import Patched, is_applied
from sglang_vl_fastpath.common.families import tower_of
from sglang_vl_fastpath.common.model import Model
from sglang_vl_fastpath.testing import parts, path, prompts, steps
from sglang_vl_fastpath.testing.compare import assert_identical, distance
from sglang_vl_fastpath.testing.environment import has_gpu
from sglang_vl_fastpath.testing.families import FAMILIES, TOWERS, family_named
from sglang_vl_fastpath.testing.samples import encode_image, gif_clip, mp4_clip, picture

_SLICES_BOUND = 0.02  # of rounding in bfloat16. A frame that saw another would be far past it


def cu_seqlens(patched: Patched) -> None:
    from sglang.srt.models import utils

    grid = torch.tensor([*tower_checks.GRID, (0, 4, 4)])
    stock = utils.compute_cu_seqlens_from_grid_numpy(grid)
    with patched():
        assert_identical(utils.compute_cu_seqlens_from_grid_numpy(grid), stock)


def positions(model_types: tuple[str, ...], patched: Patched) -> None:
    rng = random.Random(0)
    samples = [prompts.random_prompt(model_type, rng) for model_type in model_types for _ in range(20)]
    function = prompts.sglang_function(samples[0].function)
    stock = [function(**prompt.arguments()) for prompt in samples]
    with patched():
        assert_identical([function(**prompt.arguments()) for prompt in samples], stock)


def media(family: str, patched: Patched, video: str | None = None) -> None:
    images = [] if video else [encode_image(picture(500, 333)), encode_image(picture(97, 640), "PNG")]
    videos = [_clip(video)] if video else []

    def prepare() -> Any:
        """With the transport that SGLang picks for this card and model."""
        with contextlib.closing(parts.Processor(family)) as processor:
            return processor.prepared(images, videos)

    stock = prepare()
    with patched("-media_cache"):  # it has checks of its own, and would leave `early_hash` nothing to do
        patched.assert_same_media(prepare(), stock)


def repeated_media(family: str, patched: Patched) -> None:
    """Three turns, since media that is prepared on a card is kept from the second on."""
    first, second = (encode_image(picture(300, 200, seed)) for seed in (0, 1))
    turns = [([first], []), ([second, first], []), ([first, second], []), *[([first], [_clip("GIF")])] * 3]

    def prepare() -> Any:
        with contextlib.closing(parts.Processor(family)) as processor:
            results = [processor.prepared(*turn) for turn in turns]
            for item in (item for result in results for item in result["items"]):
                item["feature"] = item["feature"].cpu()  # a hit does not travel on the card
            if processor.cache and processor.cache.store.size and not processor.cache.hits:
                raise AssertionError("media that was sent again was not found")
            return results

    stock = prepare()
    with patched():
        patched.assert_same_media(prepare(), stock)


def _clip(format: str) -> bytes:
    """A GPU decodes H.264 itself, and leaves GIF to the CPU."""
    if format == "GIF":
        return gif_clip(200, 120, 11)
    if format == "B-frames":
        return mp4_clip(128, 96, 60)
    return resources.files(__package__).joinpath("clip.mp4").read_bytes()  # writing one would need PyAV


def shared_memory(patched: Patched) -> None:
    from sglang.srt.managers.mm_utils import ShmPointerMMData

    def send(features: torch.Tensor) -> Any:
        sent = ShmPointerMMData(features, precomputed_hash=7)
        return sorted(vars(sent)), pickle.loads(pickle.dumps(sent)).materialize()

    features = torch.randn(1001, 1176).bfloat16()[1:]
    stock = send(features)
    with patched():
        assert_identical(send(features), stock)


def grid_limit(patched: Patched) -> None:
    huge = {"format": "processor_output", "image_grid_thw": [[1, 60000, 60000]]}
    with patched(), contextlib.closing(parts.Processor("qwen2_vl")) as processor:
        if is_applied("grid_limit"):
            with contextlib.suppress(ValueError):
                asyncio.run(processor.process(FAMILIES["qwen2_vl"].prompt(1), [huge]))
                raise AssertionError("a huge grid was accepted")


def bad_input(family: str, patched: Patched) -> None:
    """Pixels that do not fill their grid, on which the tower would raise and stop the server."""
    short = {"pixel_values": torch.zeros(15, 1176), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    name = f"{FAMILIES[family].processor.prefix}_checks"
    with patched(), contextlib.closing(parts.Processor(family)) as processor:
        if is_applied(name):
            ids = processor.prepared([encode_image(picture(56, 56))])["input_ids"]
            with contextlib.suppress(ValueError):
                asyncio.run(processor.process(ids, [{"format": "processor_output", **short}]))
                raise AssertionError("too few pixels were accepted")


def disconnect(family: str, patched: Patched) -> None:
    """A video whose client has gone must be dropped, and SGLang must still hear of its request."""
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.managers.tokenizer_manager import DisaggregationMode, TokenizerManager
    from starlette.requests import Request

    async def gone() -> dict[str, str]:
        return {"type": "http.disconnect"}

    async def serve(processor: parts.Processor) -> None:
        manager = TokenizerManager.__new__(TokenizerManager)
        vars(manager).update(rid_to_state={}, enable_trace=False, disaggregation_mode=DisaggregationMode.NULL)
        request = GenerateReqInput(text="hello", rid="first")
        request.normalize_batch_and_arguments()
        client = Request({"type": "http", "headers": []}, gone)
        manager._init_req_state(request, client)
        assert_identical(list(manager.rid_to_state), ["first"])
        try:
            await processor.process(processor.family.prompt(videos=1), videos=[_clip("GIF")], rid="first")
        except ValueError as error:
            assert_identical("client disconnected" in str(error), True, f"that {error!r} names the cause")
        else:
            raise AssertionError("a video was prepared for a client that had gone")

    needed = {"disconnects", f"{FAMILIES[family].processor.prefix}_media"}
    with patched(), contextlib.closing(parts.Processor(family)) as processor:
        if all(map(is_applied, needed)):
            asyncio.run(serve(processor))


def chunked_prefill(family: str, patched: Patched) -> None:
    """Against stock with a cache that holds the video, where `encode_once` needs none."""
    parts.start_ranks()
    from sglang.srt.managers import mm_schedule

    def prefill(cache_bytes: int) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
        mm_schedule.init_mm_embedding_cache(cache_bytes)
        with contextlib.closing(parts.Processor(family)) as processor:
            model, seen, made = path.build_model(processor), [], []

            def note(tower: Any, args: tuple[torch.Tensor, ...], rows: torch.Tensor) -> torch.Tensor:
                seen.append(args[0])
                made.append(rows)
                return _from_pixels(args[0], rows)

            model.visual.register_forward_hook(note)
            media = [encode_image(picture(150, 100))], [_clip("GIF")]
            ids, inputs = path.deliver(
                processor, asyncio.run(processor.process(processor.family.prompt(1, 1), *media))
            )
            chunks = [path.embed(model, (ids, inputs, at, at + 90)) for at in range(0, len(ids), 90)]
            return chunks, torch.cat(seen), torch.cat(made)

    *stock, stock_rows = prefill(1 << 30)
    with patched("-tower_graph", "-qwen_mrope", "-glm_mrope", "-qwen3_image_mrope"):  # not compared here
        *ours, rows = prefill(0 if is_applied("encode_once") else 1 << 30)
    assert_identical(ours, stock, "the language model's input and the tower's")
    found = distance(rows, stock_rows)
    if found > _SLICES_BOUND:
        raise AssertionError(f"the tower's output for slices is {found:.3g} from that for the whole video")


def _from_pixels(pixels: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Rows that differ from each other, and that no rounding in the tower can change."""
    return pixels.reshape(len(rows), -1)[:, : rows.shape[1]].to(rows.dtype).contiguous()


def decode_positions(patched: Patched) -> None:
    parts.start_ranks()
    step = steps.decode_step(steps.decoding_requests(33, random.Random(0)), "cuda" if has_gpu() else "cpu")
    stock = step()
    with patched():
        assert_identical(step(), stock)


def padding(patched: Patched) -> None:
    from sglang.srt.managers import mm_utils, scheduler  # noqa: F401 (the patch arrives with it)

    prompt = steps.prompt_to_pad([("IMAGE", 1, 50), ("VIDEO", 7, 33)])
    stock = mm_utils.pad_mm_tokens(*prompt)
    with patched():
        assert_identical(mm_utils.pad_mm_tokens(*prompt), stock)


def warm_up(patched: Patched) -> None:
    parts.start_ranks()
    from sglang.srt.layers.rotary_embedding import utils

    device = "cuda" if has_gpu() else "cpu"
    q, k = torch.randn(2, 16, 16, 80, dtype=torch.float16, device=device)  # the towers' checks use bfloat16
    cos, sin = torch.randn(2, 16, 80, dtype=torch.float16, device=device)
    with patched():
        ours = utils.apply_rotary_pos_emb_native(q, k, cos, sin)
    torch.compiler.reset()
    assert_identical(ours, utils.apply_rotary_pos_emb_native(q, k, cos, sin))


def interpreted_triton(patched: Patched) -> None:
    """With no GPU the towers never reach the Triton kernels, so run them in Triton's interpreter."""
    if patched.selects("triton") and not has_gpu():
        import triton  # noqa: F401 (its absence is no mismatch)

        command = [sys.executable, "-m", "sglang_vl_fastpath.commands.verify.triton_check"]
        done = subprocess.run(
            command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
        )
        patched.used.add("triton")
        if done.returncode:
            raise AssertionError(done.stderr.strip().rpartition("\n")[2])


Checks = dict[str, Callable[[Patched], None]]

# Each with the patch that it is for
_GENERAL: dict[str, tuple[str, Callable[[Patched], None]]] = {
    "cu_seqlens": ("cu_seqlens", cu_seqlens),
    "Qwen's positions": ("qwen_mrope", partial(positions, prompts.MODEL_TYPES[:-1])),
    "GLM's positions": ("glm_mrope", partial(positions, ("glm4v",))),
    "shared memory": ("shared_memory", shared_memory),
    "the grid limit": ("grid_limit", grid_limit),
    "bad input to qwen2_vl": ("qwen_checks", partial(bad_input, "qwen2_vl")),
    "bad input to glm4v": ("glm_checks", partial(bad_input, "glm4v")),
    "a disconnect from qwen3_vl": ("qwen_media", partial(disconnect, "qwen3_vl")),
    "a disconnect from glm4v": ("glm_media", partial(disconnect, "glm4v")),
    "a chat's prefix": ("chat_prefix", scheduler_checks.chat_prefix),
    "a growing list of frames": ("frame_steps", scheduler_checks.growing_list),
    "an early prefill": ("early_prefill", scheduler_checks.early_prefill),
    "skipped frames": ("skip_frames", partial(media, "qwen2_vl", video="B-frames")),
    "kept embeddings": ("embedding_cache", scheduler_checks.kept_embeddings),
    "a mixed batch": ("mixed_batches", scheduler_checks.mixed_batches),
    "decode positions": ("decode_mrope", decode_positions),
    "padding": ("pad_tokens", padding),
    "the warm-up": ("warm_up", warm_up),
    "the Triton kernels in their interpreter": ("triton", interpreted_triton),
}


def _of_families(towers: Sequence[str], processors: Sequence[str]) -> Checks:
    return {
        **{f"the {family} tower": partial(tower_checks.eager, family) for family in towers},
        **{f"the {family} tower's graphs": partial(tower_checks.replayed, family) for family in towers},
        **{f"{family} in chunks": partial(chunked_prefill, family) for family in towers},
        **{f"{family} images": partial(media, family) for family in processors},
        **{
            f"{family} video as {format}": partial(media, family, video=format)
            for family in processors
            for format in ("GIF", "H.264")
        },
        **{f"{family} media that is sent again": partial(repeated_media, family) for family in processors},
    }


def checks_for(model: Model, applying: Container[str]) -> Checks:
    """On the generated models that have its tower and its processor."""
    towers = [tower.name] if (tower := tower_of(model)) else []
    processors = [
        name for name in (*TOWERS, "glm46v") if family_named(name).processors[0] == model.hf_processor
    ]
    general = {name: check for name, (patch, check) in _GENERAL.items() if patch in applying}
    return general | _of_families(towers, processors)


CHECKS: Checks = {name: check for name, (_, check) in _GENERAL.items()}
CHECKS |= _of_families((*TOWERS, "glm_ocr"), (*TOWERS[1:], "glm46v"))
