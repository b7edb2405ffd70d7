"""A server that someone else has started, as `advise --url` and `bench` see it."""

import os
import re
from collections.abc import Mapping
from typing import Any

import requests
from prometheus_client.parser import text_string_to_metric_families

_PREFIX = "sglang_vl_fastpath_"
_KEY = "OPENAI_API_KEY"  # which SGLang's own benchmark client reads too
_SECONDS = 30


class RemoteError(RuntimeError):
    """The message says what the server lacks, and what to do."""


class Figures:
    """The package's samples in one scrape."""

    def __init__(self, text: str) -> None:
        samples = (one for family in text_string_to_metric_families(text) for one in family.samples)
        self._samples = [one for one in samples if one.name.startswith(_PREFIX)]

    def labelled(self, name: str) -> list[tuple[dict[str, str], float]]:
        return [(one.labels, one.value) for one in self._samples if one.name == _PREFIX + name]

    def by(self, name: str, label: str) -> dict[str, float]:
        return {labels[label]: value for labels, value in self.labelled(name)}

    def total(self, name: str) -> float:
        return sum(value for _, value in self.labelled(name))


def ranks_of(settings: Mapping[str, Any]) -> int:
    """Those that encode the same request, each of which counts it."""
    return max((settings.get("tp_size") or 1) // (settings.get("attn_dp_size") or 1), 1)


class Remote:
    def __init__(self, url: str) -> None:
        """It also takes the base URL of an OpenAI client, and that of the metrics."""
        self.url = re.sub(r"(/v1|/metrics)?/*$", "", url if "://" in url else f"http://{url}")
        self._http = requests.Session()
        self._http.trust_env = False  # no proxy: its time would count, and loopback must not reach it
        self._http.verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
        if key := os.environ.get(_KEY):
            self._http.headers["Authorization"] = f"Bearer {key}"

    def get(self, path: str, timeout: float = _SECONDS) -> requests.Response:
        return self._ask("GET", path, None, timeout)

    def post(self, path: str, body: Any = None, timeout: float = 300) -> requests.Response:
        return self._ask("POST", path, body, timeout)

    def error(self, what: str) -> RemoteError:
        return RemoteError(f"{self.url}: {what}")

    def settings(self) -> dict[str, Any]:
        """SGLang's arguments, as it has resolved them."""
        reply = self.get("/server_info")
        if reply.status_code in (401, 403):
            raise self.error(f"the server wants an API key. Put it into {_KEY}.")
        try:
            return dict(reply.json(), version=reply.json()["version"])
        except (KeyError, TypeError, ValueError):
            raise self.error(f"this is no SGLang server (/server_info gives {reply.status_code}).") from None

    def figures(self) -> Figures:
        if (reply := self.get("/metrics")).status_code == 404:
            raise self.error("the server has no metrics. Start it with --enable-metrics.")
        try:
            reply.raise_for_status()
            figures = Figures(reply.text)
        except (requests.HTTPError, ValueError) as error:
            raise self.error(f"its metrics cannot be read ({str(error)[:100]}).") from None
        if not figures.total("info"):
            raise self.error(
                "the server does not run sglang_vl_fastpath. Start it with SGLANG_VL_FASTPATH=on."
            )
        return figures

    def _ask(self, method: str, path: str, body: Any, timeout: float) -> requests.Response:
        try:
            return self._http.request(method, self.url + path, json=body, timeout=timeout)
        except requests.RequestException as error:
            raise self.error(f"the server cannot be reached ({type(error).__name__}).") from None
