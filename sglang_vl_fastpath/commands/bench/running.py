"""A side whose server is up already. All that is known of it comes over HTTP."""

import uuid
from collections import Counter

from sglang_vl_fastpath.catalog import PATCHES
from sglang_vl_fastpath.commands.remote import Remote, RemoteError, ranks_of


class RunningServer(Remote):
    def __init__(self, url: str, keeps_caches: bool) -> None:
        super().__init__(url)
        self._keeps_caches = keeps_caches
        self.salt = ""  # that each request gets
        self.forget()
        settings = self.settings()
        self.model = str(settings.get("served_model_name"))
        self._ranks = ranks_of(settings)
        try:
            [(info, _), *_] = self.figures().labelled("info")
            self.note = f"{self.url} runs sglang_vl_fastpath {info['version']} under {info['mode']}."
            self._has_figures = True
        except RemoteError as lack:
            self.note = f"Tower passes and fixes are not seen at {str(lack).partition('. ')[0]}."
            self._has_figures = False

    def forget(self) -> None:
        """It is not ours to flush. Under a new salt, its caches have nothing for us and lose nothing."""
        if not self._keeps_caches:
            self.salt = uuid.uuid4().hex

    def passes(self) -> float | None:
        """So far, of all its clients."""
        return self.figures().total("tower_passes_total") / self._ranks if self._has_figures else None

    def fixes(self) -> Counter[str]:
        """How often each has acted so far, for all its clients."""
        calls = self.figures().by("fast_calls_total", "patch") if self._has_figures else {}
        return Counter({one.name: int(calls.get(one.name, 0)) for one in PATCHES if one.kind == "fix"})
