"""`qwen_checks` and `glm_checks`: a 400 where stock answers 500, hangs or stops."""
