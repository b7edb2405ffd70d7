"""Admits videos by the bytes that they will hold, so that neither short nor long ones wait unfairly."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial

Release = Callable[[], None]


class Lane:
    """A queue that admits in order, within a capacity. A claim above the capacity has the lane to itself."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self._free = max(capacity, 1)
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def is_open_to(self, size: int) -> bool:
        return not self._waiting and min(size, self.capacity) <= self._free

    async def enter(self, size: int) -> Release:
        """Waits until there is room, and returns the function that gives the room back."""
        size = min(size, self.capacity)
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((size, turn))
        self._advance()
        try:
            await turn
        except asyncio.CancelledError:
            self._leave(0 if turn.cancelled() else size)  # its turn may have come at the same moment
            raise
        return partial(self._leave, size)

    def _leave(self, size: int) -> None:
        self._free += size
        self._advance()

    def _advance(self) -> None:
        while self._waiting:
            size, turn = self._waiting[0]
            if not turn.cancelled():
                if size > self._free:
                    return
                self._free -= size
                turn.set_result(None)
            self._waiting.popleft()


class Admission:
    """Two lanes. Long clips cannot fill the one for short clips, and nothing overtakes them in their own."""

    def __init__(self, budget: int) -> None:
        self._main = Lane(budget * 3 // 4)
        self._express = Lane(budget // 4)

    async def enter(self, size: int) -> Release:
        is_short = size <= self._express.capacity // 4
        lane = self._express if is_short and not self._main.is_open_to(size) else self._main
        return await lane.enter(size)
