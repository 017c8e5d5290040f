"""How the processes of a job find each other, and on which network interface."""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from datetime import timedelta
from typing import Optional, Tuple

import torch.distributed as dist

from podtune.place import Place

#: Names a file through which local processes meet. A TCPStore would listen on every interface.
FILE_VARIABLE = "PODTUNE_RENDEZVOUS_FILE"
TIME_TO_ARRIVE = timedelta(minutes=5)
_SIOCGIFADDR = 0x8915


def open_store(place: Place) -> Tuple[dist.Store, str]:
    """Return a store that all the processes share, and the address of the first one's host."""
    store: dist.Store
    if FILE_VARIABLE in os.environ:
        store, first_host = dist.FileStore(os.environ[FILE_VARIABLE], -1), "127.0.0.1"
    elif place.launcher == "poprun":
        store, first_host = _meet_through_mpi(place)
    else:
        store, _, _ = next(dist.rendezvous("env://", timeout=TIME_TO_ARRIVE))
        first_host = os.environ["MASTER_ADDR"]
    store.set_timeout(TIME_TO_ARRIVE)
    # Left alone, Gloo listens wherever the host's name resolves, which is often loopback.
    interface = _interface_towards(first_host)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return dist.PrefixStore("podtune", store), first_host


def _meet_through_mpi(place: Place) -> Tuple[dist.Store, str]:
    from mpi4py import MPI  # type: ignore[import-not-found]  # The SDK's addons bring it.

    address = bytearray(300)
    if place.rank == 0:
        host = socket.gethostname()
        store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        address[:] = f"{host} {store.port}".encode().ljust(len(address))
    MPI.COMM_WORLD.Bcast(address, root=0)
    host, port = address.decode().split()
    return (dist.TCPStore(host, int(port)) if place.rank else store), host


def _interface_towards(host: str) -> Optional[str]:
    """Return the network interface that leads to `host`. Only on Linux, and for IPv4."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # Chooses a route, and sends nothing.
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                request = struct.pack("256s", name.encode())
                if fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24] == own:
                    return name
    return None
