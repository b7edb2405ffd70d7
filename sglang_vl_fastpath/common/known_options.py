"""The names of the media options in each supported SGLang release, as `known_options.json` records them."""

import ast
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_suffix(".json")

_ABOUT_MEDIA = re.compile(
    r"(^|_)(mm|media|multimodal|images?|videos?|vision|vit|vlm|pixels?|frames?|resize)(_|$)", re.IGNORECASE
)


class Options(NamedTuple):
    flags: set[str]  # the server's arguments and environment variables
    keys: set[str]  # the words in the processors' code that could be the key of an option


def load() -> Options:
    """Returns the names that any recorded release has."""
    releases = json.loads(FILE.read_text()).values()
    flags = {name for release in releases for name in release["flags"].split()}
    keys = {name for release in releases for name in release["keys"].split()}
    return Options(flags, keys)


def is_about_media(name: str) -> bool:
    return _ABOUT_MEDIA.search(name) is not None


def mentioned_in(sources: Iterable[str]) -> tuple[set[str], set[str]]:
    """Returns the strings in this Python code that could be names, and the attributes that it uses."""
    texts, attributes = set(), set()
    for source in sources:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute):
                attributes.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
                texts.add(node.value)
    return texts, attributes
