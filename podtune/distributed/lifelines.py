"""Detect dead processes, and tell them from slow ones, which no timeout can do.

Each process keeps an idle connection to the first. The kernel closes it when a process dies, and
probes it in case a whole host vanishes. It also answers those probes, however busy Python is.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Callable, List, Optional

from podtune.errors import RunError
from podtune.place import Place

if TYPE_CHECKING:
    from torch.distributed import Store

LOOPBACK = "127.0.0.1"
#: 30 seconds in all. TCP_KEEPALIVE is macOS's name for TCP_KEEPIDLE, from Python 3.10.
_PROBES = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_TIME_TO_UNWIND = 10.0


class LostProcessError(RunError):
    """Another process of the job has gone."""


class Lifelines:
    """Watches the other processes. If one dies and this one hangs, a thread calls `give_up`."""

    def __init__(self, give_up: Callable[[LostProcessError], None]) -> None:
        self._give_up = give_up
        self.has_crashed = False
        self._name = ""
        self._connections: List[socket.socket] = []
        self._departed: List[str] = []
        self._has_departures = threading.Event()

    def connect(self, place: Place, store: "Store", first_host: str, patience: float) -> None:
        """Connect to the first process, or on the first, wait for all the others."""
        self._name = name = f"process {place.rank} (pid {os.getpid()} on {socket.gethostname()})"
        if place.rank:
            port, first = json.loads(store.get("lifelines"))
            address = (LOOPBACK if place.is_on_one_host else first_host, port)
            self._hold(socket.create_connection(address, patience), first)
            self._tell(name)
            return
        with listen(place) as server:
            server.settimeout(patience)
            store.set("lifelines", json.dumps([server.getsockname()[1], name]))
            for _ in range(1, place.processes):
                self._hold(server.accept()[0])

    def first_loss(self, patience: float) -> Optional[LostProcessError]:
        """Return an error that names the first process to go, if one goes within `patience`."""
        return _lost(self._departed[0]) if self._has_departures.wait(patience) else None

    def say_goodbye(self) -> None:
        """Announce an orderly exit, so that the others finish. After a crash they give up."""
        self._tell([self._name, not self.has_crashed])

    def _tell(self, news: object) -> None:
        for connection in self._connections:
            with suppress(OSError):
                connection.sendall(f"{json.dumps(news)}\n".encode())

    def _hold(self, connection: socket.socket, peer: Optional[str] = None) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _PROBES.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self._connections.append(connection)
        threading.Thread(target=self._watch, args=(connection, peer), daemon=True).start()

    def _watch(self, connection: socket.socket, peer: Optional[str]) -> None:
        """Read a peer's name, unless it is known, and then each departure that it reports."""
        with suppress(OSError, ValueError), connection.makefile() as lines:
            peer = peer or json.loads(lines.readline())
            for process, said_goodbye in map(json.loads, lines):
                self._note_departure(process, said_goodbye)
        self._note_departure(peer or "a process", said_goodbye=False)

    def _note_departure(self, process: str, said_goodbye: bool) -> None:
        if process == self._name or process in self._departed:
            return
        self._departed.append(process)
        self._tell([process, said_goodbye])
        self._has_departures.set()
        if not said_goodbye:
            time.sleep(_TIME_TO_UNWIND)
            self._give_up(_lost(process))


def _lost(process: str) -> LostProcessError:
    return LostProcessError(f"Lost contact with {process}. It has ended, or cannot be reached.")


def listen(place: Place, port: int = 0) -> socket.socket:
    """Listen for the job's other processes: on loopback, unless some are on other hosts."""
    if place.is_on_one_host:
        return socket.create_server((LOOPBACK, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))
