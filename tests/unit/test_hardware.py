"""Detection and placement, on mock machines."""

import os
import platform

import pytest

from controlplane_agents.agent.hardware import detect
from controlplane_agents.keeper.placement import Placement

V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "proc/self/mountinfo": "1 0 0:1 / /cg rw shared:4 - cgroup2 cgroup2 rw\n",
    "cg/pod/cpu.max": "250000 100000\n",
    "cg/pod/memory.max": f"{2 << 30}\n",
    "cg/pod/app/cpu.max": "max 100000\n",
    "cg/pod/app/memory.max": "max\n",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
    "proc/self/mountinfo": "1 0 0:1 /docker/abc /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n",
    "cg/cpu/cpu.cfs_quota_us": "50000\n",
    "cg/cpu/cpu.cfs_period_us": "100000\n",
    "cg/memory/memory.limit_in_bytes": f"{1 << 30}\n",
}
UNLIMITED_V1 = {**V1, "cg/cpu/cpu.cfs_quota_us": "-1\n", "cg/memory/memory.limit_in_bytes": "9223372036854771712\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 6, 7})

    def look(files=(), environment=(), **declared):
        for name, text in {"proc/meminfo": "MemTotal: 8388608 kB\n", **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return detect(**declared, environment=dict(environment), root=tmp_path)

    return look


@pytest.mark.parametrize(
    ("files", "expected"),
    [({}, (4, 8192, [2, 3, 6, 7])), (V2, (2, 2048, [])), (V1, (1, 1024, [])), (UNLIMITED_V1, (4, 8192, [2, 3, 6, 7]))],
)
def test_a_containers_limits_count(machine, files, expected):
    found = machine(files)
    assert (found.cpus, found.memory_mib, found.pin_to) == expected


def test_what_is_declared_wins_and_only_real_cpus_are_pinned(machine):
    assert machine(cpus=2, memory_mib=5, gpus=2, labels=["arch=any", "a", "a"]) == (
        2,
        5,
        ["0", "1"],
        ["a", "arch=any"],
        [2, 3],
    )
    assert machine(cpus=5).pin_to == []
    assert machine().labels == [f"arch={platform.machine()}"]


def test_gpus_come_from_the_variable_then_the_devices_then_proc(machine):
    assert machine().gpus == []
    assert machine({f"proc/driver/nvidia/gpus/{bus}/information": "" for bus in "abc"}).gpus == ["0", "1", "2"]
    assert machine({"dev/nvidia2": "", "dev/nvidiactl": "", "dev/nvidia-uvm": ""}).gpus == ["0"]
    for listed, expected in {"": [], "-1": [], "3, GPU-ab,-1,4": ["3", "GPU-ab"]}.items():
        assert machine(environment={"CUDA_VISIBLE_DEVICES": listed}).gpus == expected
    assert machine(environment={"CUDA_VISIBLE_DEVICES": "3,5"}, gpus=1).gpus == ["3"]
    with pytest.raises(ValueError, match="allows only 2"):
        machine(environment={"CUDA_VISIBLE_DEVICES": "3,5"}, gpus=3)


@pytest.mark.parametrize(
    ("spec", "launch", "cpus", "gpus"),
    [
        ({"cpus_per_task": 2}, {}, [6, 7], "9,7"),
        ({"gpus_per_task": 1}, {}, [3], "7"),
        ({"exclusive": True}, {}, [2, 3, 6, 7], "9,7"),
        ({"gpus_per_task": 1}, {"step": 1}, [2, 3, 6, 7], "9,7"),
        ({}, {"cpu_ids": [2], "gpu_ids": []}, [6], ""),
        ({}, {"cpu_ids": [3, 4]}, [], "9,7"),
    ],
)
def test_the_second_of_two_tasks_gets_its_own_or_shares_all(spec, launch, cpus, gpus):
    settings = {"pin_to": [2, 3, 6, 7], "gpus": ["7", "8", "9"], "cgroup": None}
    placement = Placement(settings, spec, {"cpu_ids": [0, 1, 2, 3], "gpu_ids": [2, 0], **launch}, 2)
    assert (placement.cpus(1), placement.visible_gpus(1)) == (cpus, gpus)
