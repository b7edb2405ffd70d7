"""Patches of cu_seqlens and M-RoPE."""
