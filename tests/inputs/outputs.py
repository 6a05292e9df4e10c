"""Made-up output of nvidia-smi and nccl-tests, laid out as their versions do."""

A100, V100 = "NVIDIA A100-SXM4-80GB", "Tesla V100-SXM2-32GB"


def table(name=A100, mib=81920, gpus=8, driver=550, mig="Disabled", mode="On"):
    """Drivers before 530 cut the name at 18 characters, and those before 450 have no row for MIG."""
    width = 30 if driver >= 530 else 18
    name = name if len(name) <= width else name[: width - 3] + "..."
    rule = "+" + "-" * (width + 13) + "+----------------------+----------------------+"
    lines = [
        "Tue Mar  3 10:00:00 2026",
        f"| NVIDIA-SMI {driver}.54.15    Driver Version: {driver}.54.15    CUDA Version: 12.4     |",
        "| GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |",
        "| Fan  Temp  Perf  Pwr:Usage/Cap|         Memory-Usage | GPU-Util  Compute M. |",
        rule.replace("-", "="),
    ]
    for index in range(gpus):
        lines += [
            f"|{index:4}  {name:<{width}}  {mode:<4} | 00000000:{index + 16:02X}:00.0 Off |                    0 |",
            f"| N/A   31C    P0    61W / 400W |   7012MiB / {mib}MiB |      0%      Default |",
            *[f"|                               |                      | {mig:>20} |"] * (driver >= 450),
            rule,
        ]
    lines += [
        "| MIG devices:                                                                |",
        "|  0    1   0   0  |     13MiB / 20096MiB | 42      0 |  3   0    2    0    0 |",
        "| Processes:                                                                  |",
        "|    0   N/A  N/A      4242      C   python                           7010MiB |",
    ]
    return "\n".join(lines) + "\n"


def query(name=A100, mib=81920, gpus=8):
    rows = [f"{index}, {name}, 7012 MiB, {mib} MiB\n" for index in range(gpus)]
    return "index, name, memory.used [MiB], memory.total [MiB]\n" + "".join(rows)


def topology(gpus=8, between=lambda one, other: "NV12"):
    names = [f"GPU{index}" for index in range(gpus)]
    lines = ["\t\x1b[4m" + "\t".join([*names, "NIC0", "CPU Affinity", "NUMA Affinity"]) + "\x1b[0m"]
    for one, name in enumerate(names):
        cells = [" X " if one == other else between(one, other) for other in range(gpus)]
        lines.append("\t".join([name, *cells, "PXB", "0-31,64-95", "0"]))
    lines += ["\t".join(["NIC0", *["PXB"] * gpus, " X "]), "", "Legend:", "  X    = Self", "  NIC0: mlx5_0"]
    return "\n".join(lines) + "\n"


def log(algbw, nodes=1, gpus=8, collective="all_reduce", name=A100, old=False, listed=True, largest=2**30):
    """A run whose largest message reaches `algbw`, and whose smallest takes 48 us."""
    ranks = nodes * gpus
    factor = (ranks - 1) / ranks * (2 if collective == "all_reduce" else 1)
    lines = [f"# Collective test starting: {collective}_perf"] * (listed and not old)
    if listed:
        lines += [f"# nThread 1 nGpus 1 minBytes 8 maxBytes {largest} step: 2(factor)", "# Using devices"]
        for rank in range(ranks):
            place = f"Pid {900 + rank} on node{rank // gpus + 1} device  {rank % gpus}"
            lines.append(f"#  Rank {rank:2} {'' if old else 'Group  0 '}{place} [0x1a] {name}")
    redop = "sum" if "reduce" in collective else "" if old else "none"
    heads = "redop" if old else "redop    root"
    lines.append(f"#   size   count   type   {heads}   time   algbw   busbw #wrong   time   algbw   busbw #wrong")
    for size in (8, 2**16, largest):
        time_us = size / algbw / 1e3 if size == largest else 48 + (size > 8)
        rate = size / time_us / 1e3
        figures = f"{time_us:9.{0 if time_us > 1e4 else 2}f} {rate:7.2f} {rate * factor:7.2f}  {'N/A' if old else 0}"
        lines.append(f"{size:12} {size // 4:12}  float  {redop}  {'' if old else -1} {figures} {figures}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 12.3456", ""])


def labelled(text, label):
    return "".join(f"{label}{line}\n" for line in text.splitlines())
