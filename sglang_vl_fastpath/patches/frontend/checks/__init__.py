"""The adapters of `qwen_checks` and `glm_checks`: a 400 where stock breaks, and the way in for the fixes."""
