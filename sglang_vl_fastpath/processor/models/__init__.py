"""What differs between the families of models: their prompts, their positions, and a video's frames and size.

Read `base.py` first, which is the interface, and then `qwen.py` or `glm.py`. `registry.py` picks the family.
`hf_config.py` reads the settings of transformers' processors, and `sizing.py` has arithmetic that all share.
"""
