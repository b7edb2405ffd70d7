"""Which requests a fix has changed. Their answers are meant to differ from stock's."""

from collections import defaultdict
from collections.abc import Sequence

from sglang_vl_fastpath.commands.bench.client import Server
from sglang_vl_fastpath.commands.bench.workloads import Messages, media_of


class Corrected:
    def __init__(self, server: Server) -> None:
        self._server, self._so_far = server, server.fixes()
        self._by_media: dict[int, set[str]] = defaultdict(set)

    def after(self, requests: Sequence[Messages]) -> set[str]:
        """The fixes that acted on these, which are all that the server got since the last call.

        On media that the cache has kept, a fix acted when it first came.
        """
        before, self._so_far = self._so_far, self._server.fixes()
        media = [self._by_media[hash(one)] for messages in requests for one in media_of(messages)]
        acted = set(self._so_far - before)
        for known in media:
            known |= acted
        return acted.union(*media)
