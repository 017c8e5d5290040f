"""`Pages`: who uses each page of one key-value cache, and which pages are worth keeping."""

import heapq
from typing import Dict, Iterable, Optional


class Pages:
    """A full page may have a *key*, a digest of all the tokens up to its end.

    Such a page outlives its users until its room is needed, so that a later sequence with the same
    start can find it.
    """

    def __init__(self, count: int) -> None:
        self._free = list(range(count))  # A heap: reusing the lowest leaves other memory untouched.
        self._users = [0] * count
        self._keys: Dict[int, bytes] = {}
        self._by_key: Dict[bytes, int] = {}
        self._idle: Dict[int, None] = {}  # With a key but no user, the longest unused first.

    def new(self) -> int:
        page = heapq.heappop(self._free) if self._free else next(iter(self._idle))
        if page in self._keys:
            del self._by_key[self._keys.pop(page)]
        self.share([page])
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] += 1
            self._idle.pop(page, None)

    def drop(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                heapq.heappush(self._free, page)

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def remember(self, page: int, key: bytes) -> None:
        if self._by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def find(self, key: bytes) -> Optional[int]:
        return self._by_key.get(key)
