"""The cluster alone, under a stand-in for poprun, and its lifelines."""

import os
import queue
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from podtune.distributed import cluster, lifelines, rendezvous
from podtune.distributed.lifelines import Lifelines
from podtune.errors import InputError
from podtune.place import Layout, Place, find_place, is_first_process


def test_one_process_needs_no_connection():
    alone = cluster.join(Layout())
    tensor = torch.ones(2)
    assert (alone.index, alone.count, alone.local_count, alone.is_first) == (0, 1, 1, True)
    assert (alone.gather(3), alone.on_first(lambda: 4), alone.on_all(lambda: 5)) == ([3], 4, 5)
    assert alone.share(tensor) is tensor
    assert not torch.distributed.is_initialized()


def test_instances_must_agree_with_torchrun(monkeypatch):
    for name, value in {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    assert not is_first_process()
    with pytest.raises(InputError, match="--instances is 4, but torchrun started 2 on this host"):
        cluster.join(Layout(tp=4, instances=4))


def test_an_error_that_no_loss_explains_is_left_alone():
    with pytest.raises(RuntimeError, match="a bug"), cluster.translating_torch_errors():
        raise RuntimeError("a bug")


def test_poprun_gives_the_place(monkeypatch):
    popdist = SimpleNamespace(
        isPopdistEnvSet=lambda: True, getInstanceIndex=lambda: 3, getNumInstances=lambda: 4
    )
    monkeypatch.setitem(sys.modules, "popdist", popdist)
    for name, value in {"SIZE": 4, "LOCAL_RANK": 1, "LOCAL_SIZE": 2}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))
    assert find_place() == Place("poprun", 3, 4, 1, 2)


def test_instances_of_poprun_meet_through_mpi(monkeypatch):
    sent = []

    def broadcast(buffer, root):
        sent.append(bytes(buffer))
        buffer[:] = sent[root]

    mpi = SimpleNamespace(COMM_WORLD=SimpleNamespace(Bcast=broadcast))
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=mpi))
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.0.1")
    monkeypatch.setattr(os, "environ", {})
    (first, _), (second, host) = (rendezvous.open_store(Place("poprun", i, 2)) for i in range(2))
    first.set("key", "value")
    assert (second.get("key"), host) == (b"value", "127.0.0.1")


@pytest.mark.parametrize(
    "given, gloo, nccl",
    [
        ({}, "lo", "=lo"),
        ({"GLOO_SOCKET_IFNAME": "ib0,ib1"}, "ib0,ib1", "=ib0,ib1"),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, "lo", "^docker"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="Loopback has another name.")
def test_nccl_takes_the_interface_that_gloo_does(monkeypatch, tmp_path, given, gloo, nccl):
    monkeypatch.setattr(os, "environ", {rendezvous.FILE_VARIABLE: str(tmp_path / "store"), **given})
    rendezvous.open_store(Place("torchrun", 0, 2))
    assert [os.environ[f"{name}_SOCKET_IFNAME"] for name in ("GLOO", "NCCL")] == [gloo, nccl]


@pytest.fixture
def tied(monkeypatch):
    """The lifelines of three processes, and the losses at which any of them gave up."""
    monkeypatch.setattr(lifelines, "_TIME_TO_UNWIND", 0)
    losses, store = queue.Queue(), torch.distributed.HashStore()
    ends = [Lifelines(losses.put) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        places = [Place("torchrun", rank, 3, rank, 3) for rank in range(3)]
        list(threads.map(lambda end, place: end.connect(place, store, "unused", 60), ends, places))
    yield ends, losses
    for end in ends:
        end.say_goodbye()


def test_every_process_learns_which_one_was_lost(tied):
    (first, second, third), losses = tied
    assert first.first_loss(0) is None
    third._connections[0].shutdown(socket.SHUT_WR)  # As the kernel does for a dead process.
    for error in (first.first_loss(60), second.first_loss(60), losses.get(), losses.get()):
        assert str(error).startswith("Lost contact with process 2 (pid ")


def test_a_process_that_says_goodbye_ends_no_other(tied):
    (first, second, third), losses = tied
    second.say_goodbye()
    second._connections[0].shutdown(socket.SHUT_WR)
    assert all("process 1" in str(end.first_loss(60)) for end in (first, third))
    assert losses.empty()
