from types import SimpleNamespace

import pytest

from podtune.planning.needs import host_memory, this_machine

GIB = 2**30


def use_system(monkeypatch, **own):
    system = SimpleNamespace(total=64 * GIB, available=40 * GIB, free=GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: system)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(**own))


def group_2(path, limit, used, cache=0):
    folder = f"sys/fs/cgroup/{path}"
    return {
        f"{folder}/memory.max": limit,
        f"{folder}/memory.current": used,
        f"{folder}/memory.stat": f"anon 1\nactive_file {cache // 2}\ninactive_file {cache // 2}",
    }


def group_1(path, limit, used, cache=0):
    folder = f"sys/fs/cgroup/memory/{path}"
    return {
        f"{folder}/memory.limit_in_bytes": limit,
        f"{folder}/memory.usage_in_bytes": used,
        f"{folder}/memory.stat": f"inactive_file 1\ntotal_inactive_file {cache}",
    }


@pytest.mark.parametrize(
    "membership, groups, free, total",
    [
        ("", {}, 41, 64),
        ("0::/job", group_2("job", "max", GIB), 41, 64),
        ("0::/job", group_2("job", 8 * GIB, 7 * GIB, cache=4 * GIB), 6, 8),
        ("0::/a/b", {**group_2("a/b", 32 * GIB, GIB), **group_2("a", 16 * GIB, 12 * GIB)}, 5, 16),
        ("0::/job", group_2("job", 128 * GIB, GIB), 41, 64),
        ("5:cpu:/x\n4:memory:/job\n0::/", group_1("job", 8 * GIB, 5 * GIB, 2 * GIB), 6, 8),
        ("4:memory:/job", group_1("job", 2**63 - 4096, GIB), 41, 64),
        ("4:memory:/docker/abc", group_1("", 4 * GIB, 2 * GIB), 3, 4),  # mounted at its own group
    ],
)
def test_memory_honours_cgroups(membership, groups, free, total, tmp_path, monkeypatch):
    use_system(monkeypatch, rss=3 * GIB, shared=2 * GIB)
    for name, content in {"proc/self/cgroup": membership, **groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert host_memory(tmp_path) == (free * GIB, total * GIB)


def test_free_memory_is_known_without_proc(tmp_path, monkeypatch):
    free, total = host_memory(tmp_path)
    assert 0 < free < total
    use_system(monkeypatch, rss=GIB)  # as on macOS
    assert host_memory(tmp_path) == (41 * GIB, 64 * GIB)


def test_folders_need_not_exist_and_are_not_made(tmp_path):
    room = this_machine("cpu", tmp_path / "a" / "scratch", tmp_path / "run").free
    assert room.one_disk and room.scratch > 0 and room.output > 0
    assert not list(tmp_path.iterdir())


def test_a_gpu_is_asked_for_its_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (70 * GIB, 80 * GIB))
    free, total, gpus = this_machine("cuda", tmp_path)
    assert (free.accelerator, total.accelerator, gpus) == (70 * GIB, 80 * GIB, 2)
