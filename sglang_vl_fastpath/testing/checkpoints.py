"""Small seeded checkpoints with the real models' architecture and pixel limits. Nothing is downloaded."""

from pathlib import Path
from typing import Any

import torch

from sglang_vl_fastpath.testing.families import Family, family_named

_PRINTABLE = 94  # the first tokens of the byte alphabet, "!" to "~"
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for c in m.content %}{% if c.type in ('image', 'image_url') %}IMAGE"
    "{% elif c.type in ('video', 'video_url') %}VIDEO{% else %}{{ c.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_checkpoint(name: str, folder: Path, weights: bool = True) -> Path:
    """Write family `name` to `folder`. A processor or a tower alone needs no `weights`."""
    family = family_named(name)
    tokenizer = _tokenizer(family)
    _processor(family, tokenizer).save_pretrained(folder)
    config = _config(family, tokenizer)
    config.save_pretrained(folder)
    if weights:
        _write_weights(config, folder)
    return folder


@torch.no_grad()
def randomize(module: torch.nn.Module, seed: int = 0) -> None:
    """Weights large enough that a wrong position or a dropped residual moves the output visibly."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(module.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            noise = noise * 0.1 + name.endswith("weight")
        elif not any(table in name for table in ("pos_embed", "position_embedding", "embed_tokens")):
            noise /= (parameter.shape[-1] if "experts" in name else parameter[0].numel()) ** 0.5
        parameter.copy_(noise.bfloat16())  # the same values in every type


def _tokenizer(family: Family) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    names = ["endoftext", "im_start", "im_end", *dict(family.tokens).values()]
    core.add_special_tokens([f"<|{name}|>" for name in names])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=_CHAT_TEMPLATE.replace("IMAGE", family.image_mark).replace("VIDEO", family.video_mark),
    )


def _processor(family: Family, tokenizer: Any) -> Any:
    import transformers

    def part(class_name: str, pixels: tuple[int, int]) -> Any:
        options = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} if family.patch_size == 16 else {}
        size = {"shortest_edge": pixels[0], "longest_edge": pixels[1]}
        return getattr(transformers, class_name)(size=size, patch_size=family.patch_size, **options)

    whole, image, video = family.processors
    return getattr(transformers, whole)(
        image_processor=part(image, family.image_pixels),
        video_processor=part(video, family.video_pixels),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    )


def _config(family: Family, tokenizer: Any) -> Any:
    from transformers import AutoConfig

    def token(name: str) -> int:
        return tokenizer.convert_tokens_to_ids(f"<|{name}|>")

    text = {
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 65536,
        "bos_token_id": None,
        "eos_token_id": token("im_end"),
        "pad_token_id": token("endoftext"),
    }
    return AutoConfig.for_model(
        family.type_name or family.name,
        text_config=text | family.small_text,
        vision_config=dict(family.small_vision),
        architectures=[family.architecture],
        tie_word_embeddings=False,
        dtype="bfloat16",
        **{f"{role}_token_id": token(name) for role, name in family.tokens},
    )


def _write_weights(config: Any, folder: Path) -> None:
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForImageTextToText
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    model = AutoModelForImageTextToText.from_config(config)
    randomize(model)
    model.lm_head.weight.data[_PRINTABLE:] = 0  # so every token is a whole character, and streams at once
    model.save_pretrained(folder)
    if config.model_type == "qwen3_vl_moe":
        # SGLang reads the released checkpoints' expert layout, [experts, in, out].
        file = folder / "model.safetensors"
        tensors = {
            k: v.mT.contiguous() if ".experts." in k else v.clone() for k, v in load_file(file).items()
        }
        save_file(tensors, file, metadata={"format": "pt"})
