"""Import a cluster from what Slurm prints."""

import pytest

from whale.errors import InputError
from whale.inputs.clusters import load_cluster
from whale.service.machine.cluster_import import import_cluster


def scontrol(name, gres="gpu:a100:4(S:0-1)", state="IDLE", separator="\n   "):
    lines = (
        f"NodeName={name} Arch=x86_64 CoresPerSocket=32 ",
        "AvailableFeatures=ib,a100-80g",
        f"Gres={gres}",
        f"NodeAddr={name} NodeHostName={name} Version=23.11.4",
        "OS=Linux 5.15.0-105-generic #115-Ubuntu SMP Mon Apr 15 09:52:04 UTC 2024",
        "RealMemory=515000 AllocMem=0 FreeMem=480000 Sockets=2 Boards=1",
        f"State={state} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A",
        "CfgTRES=cpu=64,mem=515000M,billing=64,gres/gpu=4" if "gpu" in gres else "CfgTRES=cpu=64",
        "AllocTRES=cpu=8,gres/gpu=1",
    )
    return separator.join(lines) + "\n\n"


def shapes(*texts, **options):
    imported = import_cluster({f"file{number}": text for number, text in enumerate(texts)}, **options)
    return [(group.device.name, group.devices, group.count) for group in load_cluster(imported.content()).groups]


SMALL, LARGE = [("A100-40GB", 4, 4)], [("A100-80GB", 4, 4)]
PLAIN = """PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST
batch*       up 2-00:00:00      3   idle gpu[01-02,04]
batch*       up 2-00:00:00      1    mix gpu03
batch*       up 2-00:00:00      1  down* gpu05
empty        up   infinite      0    n/a
"""
BY_NODE = """me@login:~$ sinfo -N -o "%N %P %G %m %f %T"
NODELIST PARTITION GRES MEMORY AVAIL_FEATURES STATE
cpu1 cpu (null) 250000 ib idle
""" + "".join(f"gpu0{n} {part} gpu:4 512000+ ib,A100,80GB idle~\n" for n in range(4) for part in ("short*", "long"))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["NODELIST GRES\ngpu[01-04] gpu:a100:4(S:0-1)\n"], SMALL),
        (["gpu[01-04] gpu:a100:4(S:0,2),shard:a100:16(S:0-1)\n"], SMALL),
        (["NODELIST|NODES|GRES|STATE\nr[1-2]n[1-2]|4|gpu:nvidia_a100-sxm4-80gb:4|allocated\n"], LARGE),
        (
            [
                "GRES        GRES_USED        HOSTNAMES\n"
                + "".join(f"gpu:a100:4 gpu:a100:1(IDX:0) g{n}\n" for n in range(4))
            ],
            SMALL,
        ),
        ([BY_NODE], LARGE),
        (
            [
                "".join(scontrol(f"g{n}") for n in range(4))
                + scontrol("g9", state="IDLE+DRAIN")
                + scontrol("c", "(null)")
            ],
            LARGE,
        ),
        (["".join(scontrol(f"g{n}", state="IDLE+CLOUD+POWERED_DOWN", separator=" ") for n in range(4))], LARGE),
        (
            ["NodeName=DEFAULT Gres=gpu:a100:4\nNodeName=g[1-4] CPUs=64\nPartitionName=p Nodes=g[1-4] State=DOWN\n"],
            SMALL,
        ),
        (
            ["# GPUs\nNodeName=g[1-4] Name=gpu Type=a100 File=/dev/nvidia[0-3]\nNodeName=g[1-4] Name=mps Count=400\n"],
            SMALL,
        ),
        (["NodeName=g[1-4] Name=gpu Type=a100 File=/dev/nvidia[0-3]\n", "NODELIST GRES\ng[1-4] gpu:4\n"], SMALL),
        (["".join(f"Name=gpu Type=a100 File=/dev/nvidia{n} Cores=0-7\n" for n in range(4)), PLAIN], SMALL),
        (["AutoDetect=nvml\n", "NODELIST GRES\ng[1-4] gpu:a100_80:4\n"], LARGE),
        (["NODELIST GRES\ng[1-8] gpu:a100:4\n", "g1\ng2\ng3\ng4\n"], SMALL),
        (
            ["NODELIST GRES\nh[1-2] gpu:nvidia_h100_80gb_hbm3:8\nv[1-3] gpu:v100-32:2\nm1 gpu:a100_3g.20gb:8\n"],
            [("H100", 8, 2), ("V100-32GB", 2, 3)],
        ),
    ],
)
def test_each_form_gives_the_nodes(texts, expected):
    assert shapes(*texts) == expected


def test_nvidia_smi_or_a_flag_says_which_gpu_it_is():
    listing = "".join(
        f"GPU {n}: NVIDIA A100-SXM4-80GB (UUID: GPU-{n:08}-aaaa-bbbb-cccc-dddddddddddd)\n" for n in range(4)
    )
    for gres in ("gpu:4", "gpu:a100:4", "gpu:tesla:4"):
        sinfo = f"NODELIST GRES\nn[1-4] {gres}\n"
        assert shapes(sinfo, listing) == shapes(sinfo, device="A100-80GB") == LARGE
    assert shapes(PLAIN, listing) == LARGE


def test_the_file_has_the_hosts_memory_and_says_what_was_left_out():
    imported = import_cluster({"nodes.txt": scontrol("g1") + scontrol("g2", state="DOWN*") + scontrol("c", "(null)")})
    assert load_cluster(imported.content()).groups[0].host_memory_bytes == 515000 * 2**20
    assert "down or drained, such as g2" in imported.to_yaml() and "lists no GPU" in imported.to_yaml()


def test_an_unknown_type_asks_for_its_figures():
    assert "mi250" in import_cluster({"s": "NODELIST GRES\nn[1-4] gpu:mi250:4\n"}).request


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN, "sinfo -N -o"),
        ("NODELIST GRES\nn[1-4] gpu:4\n", "does not say which GPUs n1 has"),
        ("NODELIST GRES\nn[1-4] (null)\n", "no node with a GPU"),
        ("NODELIST GRES\nn[1-4,7 gpu:a100:4\n", "line 2: the list of nodes"),
        ("NODELIST GRES\nn[1-4] gpu:nvidia_a100-sx\n", "cut short"),
        ("NODELIST GRES\nnode[01-04,07-09,11-gpu:a100:4\n", "does not have the header's 2 columns"),
        ("NODES NODELIST GRES\n9 n[1-4] gpu:a100:4\n", "9 nodes"),
        ("NODELIST GRES\nn[1-999]r[1-999]s[1-999] gpu:a100:4\n", "over the limit"),
        ("NODELIST GRES\nn1 gpu:a100:9999\n", "over the limit"),
    ],
)
def test_what_cannot_be_right_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        shapes(text)
