"""The environment in which SGLang runs on a machine with no GPU and no system FFmpeg."""

import ctypes.util
import importlib.util
import os
import re
import shlex
import shutil
import sys
import uuid
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from pathlib import Path

PLATFORM = "fastpath_plain_cpu"


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def sglang_environment(folder: Path) -> dict[str, str]:
    """This process's environment, plus what SGLang needs here. Writes its support files to `folder`."""
    env = dict(os.environ)
    if has_gpu() and importlib.util.find_spec("sgl_kernel") is None:
        print("This SGLang lacks its GPU kernels (sgl_kernel), so it runs on the CPU.", file=sys.stderr)
        env["CUDA_VISIBLE_DEVICES"] = ""
    if (not has_gpu() or env.get("CUDA_VISIBLE_DEVICES") == "") and not _names_a_platform(env):
        _prepend(env, "PYTHONPATH", _write_platform(folder / "platform"))
        env["SGLANG_PLATFORM"] = PLATFORM
        if not shutil.which(env.get("CXX", "g++")):
            env["TORCHDYNAMO_DISABLE"] = "1"  # SGLang's rotary embedding asks for torch.compile
    if ffmpeg := _link_ffmpeg(folder / "ffmpeg"):
        _prepend(env, "LD_LIBRARY_PATH", ffmpeg)
    return env


def use_cpu_platform(folder: Path) -> None:
    """Let this process build SGLang's towers and processors on a plain CPU. Call it before importing them."""
    if not has_gpu() and not _names_a_platform(os.environ):
        sys.path.append(str(_write_platform(folder / "platform")))
        _prepend(os.environ, "PYTHONPATH", folder / "platform")
        os.environ["SGLANG_PLATFORM"] = PLATFORM


def _names_a_platform(env: Mapping[str, str]) -> bool:
    return bool(env.get("SGLANG_USE_CPU_ENGINE") or env.get("SGLANG_PLATFORM"))


def _publish(path: Path, write: Callable[[Path], object]) -> None:
    """Another command may be reading `path`, or writing it too, so it is replaced in one step."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    write(draft)
    draft.replace(path)


def _prepend(env: MutableMapping[str, str], name: str, folder: Path) -> None:
    env[name] = os.pathsep.join(filter(None, [str(folder), env.get(name)]))


def _write_platform(folder: Path) -> Path:
    return _write_plugin(folder, "cpu_platform.py", PLATFORM, "sglang.srt.platforms")


def add_probe(env: dict[str, str], folder: Path) -> None:
    """Make a server in `env` report its tower passes. See `probe.py`."""
    _prepend(
        env, "PYTHONPATH", _write_plugin(folder / "probe", "probe.py", "fastpath_probe", "sglang.srt.plugins")
    )


def _write_plugin(folder: Path, source: str, name: str, group: str) -> Path:
    """A distribution of its own: declared in ours, it would load on production servers too."""
    info = folder / f"{name}-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    files = {
        info / "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n",
        info / "entry_points.txt": f"[{group}]\n{name} = {name}:activate\n",
        folder / f"{name}.py": Path(__file__).with_name(source).read_text(),
    }
    for path, text in files.items():
        _publish(path, partial(Path.write_text, data=text))
    return folder


def _link_ffmpeg(folder: Path) -> Path | None:
    """Link the FFmpeg libraries in PyAV's wheel under the plain names that torchcodec looks for.

    A system's own FFmpeg comes first, unless FASTPATH_FFMPEG is `pyav`.
    """
    av = importlib.util.find_spec("av")
    uses_the_systems = ctypes.util.find_library("avcodec") and os.environ.get("FASTPATH_FFMPEG") != "pyav"
    if uses_the_systems or av is None or av.origin is None:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    for library in Path(av.origin).parent.with_name("av.libs").glob("*.so*"):
        names = [library.name]
        if plain := re.fullmatch(r"(lib(?:av|sw)\w+)-\w+(\.so\.\d+).*", library.name):
            names.append(plain[1] + plain[2])
        for name in names:
            _publish(folder / name, partial(os.symlink, library))
    return folder


if __name__ == "__main__":  # for tools/run
    for variable, value in sglang_environment(Path(sys.argv[1])).items() - os.environ.items():
        print(f"export {variable}={shlex.quote(value)}")
