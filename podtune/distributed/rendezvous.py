"""How the processes of a job find each other, and on which network interface."""

import os
import re
import socket
import time
import zlib
from contextlib import suppress
from datetime import timedelta
from typing import Optional, Tuple

import psutil
import torch.distributed as dist

from podtune.distributed.lifelines import LOOPBACK, listen
from podtune.errors import InputError
from podtune.place import Place

#: Names a file through which local processes meet, so that they need no port.
FILE_VARIABLE = "PODTUNE_RENDEZVOUS_FILE"
TIME_TO_ARRIVE = timedelta(minutes=5)
#: Together these tell one job of srun or of Open MPI from another.
_JOB_VARIABLES = {"srun": ("SLURM_JOB_ID", "SLURM_STEP_ID"), "mpirun": ("PMIX_NAMESPACE",)}
_PORTS = range(20000, 30000)  # Below those that the system hands out.
_POLL = 0.05


def open_store(place: Place) -> Tuple[dist.Store, str]:
    """Return a store that all the processes share, and the address of the first one's host."""
    store: dist.Store
    if FILE_VARIABLE in os.environ:
        store, first_host = dist.FileStore(os.environ[FILE_VARIABLE], -1), LOOPBACK
    elif place.launcher == "poprun":
        store, first_host = _meet_through_mpi(place)
    elif place.launcher == "torchrun":
        store, _, _ = next(dist.rendezvous("env://", timeout=TIME_TO_ARRIVE))
        store, first_host = _for_this_attempt(store, place), os.environ["MASTER_ADDR"]
    else:
        store, first_host = _meet_at_the_first(place)
    store.set_timeout(TIME_TO_ARRIVE)
    # Left alone, Gloo listens wherever the host's name resolves, which is often loopback.
    interface = _interface_towards(first_host)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if os.environ.get("GLOO_SOCKET_IFNAME"):  # Without "=", NCCL takes a name as a prefix.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={os.environ['GLOO_SOCKET_IFNAME']}")
    return dist.PrefixStore("podtune", store), first_host


def _for_this_attempt(store: dist.Store, place: Place) -> dist.Store:
    """Return an unused part of torchrun's store, which keeps its keys through a restart.

    Each host counts restarts differently, so every process draws a ticket, and the first process
    answers each ticket with its own.
    """
    desk = dist.PrefixStore("podtune-attempts", store)
    attempt = ticket = desk.add("tickets", 1)
    if place.rank:
        attempt = int(desk.get(f"answer-{ticket}"))
    desk.add(f"arrived-{attempt}", 1)
    answered, deadline = 0, time.monotonic() + TIME_TO_ARRIVE.total_seconds()
    while place.rank == 0 and (arrived := desk.add(f"arrived-{attempt}", 0)) < place.processes:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {arrived} arrived")
        while answered < desk.add("tickets", 0):
            answered += 1
            desk.set(f"answer-{answered}", str(attempt))
        time.sleep(_POLL)
    return dist.PrefixStore(f"attempt-{attempt}", store)


def _meet_at_the_first(place: Place) -> Tuple[dist.Store, str]:
    """Meet at a port of the first process, since srun and mpirun offer no store."""
    host = _first_host(place)
    job = ".".join(os.environ.get(name, "") for name in _JOB_VARIABLES[str(place.launcher)])
    port = int(os.environ.get("MASTER_PORT") or _PORTS[zlib.crc32(job.encode()) % len(_PORTS)])
    try:
        server = None if place.rank else listen(place, port).detach()
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            "Set MASTER_PORT to a free one."
        ) from None
    store = dist.TCPStore(
        host,
        port,
        is_master=place.rank == 0,
        timeout=TIME_TO_ARRIVE,
        wait_for_workers=False,
        master_listen_fd=server,
        use_libuv=False,  # In PyTorch 2.4, libuv cannot take over a socket.
    )
    return dist.PrefixStore(job, store), host


def _first_host(place: Place) -> str:
    if place.is_on_one_host:
        return LOOPBACK
    if os.environ.get("MASTER_ADDR"):
        return os.environ["MASTER_ADDR"]
    if place.launcher == "srun" and "SLURM_STEP_NODELIST" in os.environ:
        # The first of "gpu[03-05,08],big1" is gpu03.
        return re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[0]
    raise InputError(
        f"{place.launcher} started {place.processes} processes, and does not say where the first "
        f"is. Give them its host's address: {place.launcher} ... env MASTER_ADDR=HOST podtune ..."
    )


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
    """Return the network interface that leads to `host`. Only for IPv4."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # Chooses a route, and sends nothing.
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == probe.getsockname()[0] for each in addresses):
                return name
    return None
