"""Reading and recording the releases of SGLang, for tools/check_release.py."""
