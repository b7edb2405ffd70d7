"""Imported once by a fork server, so that each SGLang server forked from it is ready in a few seconds."""

import multiprocessing
import os
import runpy
import sys

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import sglang.srt.entrypoints.http_server  # noqa: F401
from sglang.srt.managers.multimodal_processor import import_processors
from sglang.srt.models.registry import ModelRegistry

ModelRegistry.get_supported_archs()
import_processors("sglang.srt.multimodal.processors")


def serve(arguments, env, log, prelude):
    os.setsid()
    with open(log, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.clear()
    os.environ.update(env)
    sys.path += env["PYTHONPATH"].split(os.pathsep)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None  # SGLang asks for spawn
    sys.argv[1:] = arguments
    exec(prelude, {})
    runpy.run_module("sglang.launch_server", run_name="__main__")
