"""Predict the Whale paper's experiments, and plot them: python benchmarks/search_paper.py [plot.svg]

From Alibaba's tutorial: V100-16GB, 35 Gbit/s between nodes, float32. Assumed: 8 GPUs in a node, a sequence of 384,
TensorFlow without XLA, and local BatchNorm as under Horovod. The paper's batch sizes are unknown, so they are swept.

"Tuned" is the best data parallelism that the search finds: gradients in buckets behind the backward pass, with
accumulation, recomputation or ZeRO where they help. "Flat ring" accumulates as memory needs, and then sends all
gradients round one ring of all GPUs, with no overlap. Each hop of that ring gets a node's whole network.
"""

import sys
from pathlib import Path

import whale

NETWORK_BYTES_PER_S = 35e9 / 8
SIZES = (8, 16, 32, 64)
# The model, its sequence length, the kinds of GPU in equal numbers, and samples for each GPU.
EXPERIMENTS = {
    "BERT-Large": ("bert-large", 384, ["V100-16GB"], (2, 8, 32)),
    "ResNet-50, 100,000 classes": ("resnet50-100k", None, ["V100-16GB"], (8, 32)),
    "BERT-Large, V100 + P100": ("bert-large", 384, ["V100-16GB", "P100"], (8, 32)),
}
LINES = {"Chosen plan": "#1565c0", "Tuned data parallelism": "#ef6c00", "Flat ring": "#757575"}
RUNTIME = "tensorflow"


def cluster(kinds, size):
    each = size // len(kinds)
    node = {"devices": min(each, 8), "count": max(each // 8, 1), "network": "35 Gbit/s"}
    return {"nodes": [node | {"device": kind} for kind in kinds]}


def flat_ring_s(profile, kinds, size, samples):
    """The slowest GPU's time for its samples, and then the ring."""
    alone = whale.plan(
        profile, f"1x{kinds[-1]}", batch_size=samples, strategy="offload=none", runtime=RUNTIME, local_batch_norm=True
    )
    nodes = cluster(kinds, size)["nodes"]
    crosses = len(nodes) > 1 or nodes[0]["count"] > 1
    rate = NETWORK_BYTES_PER_S if crosses else alone.cluster.groups[0].link.bytes_per_s
    return alone.estimate.step_time_s + 2 * (size - 1) / size * 4 * profile.trainable_parameters / rate


def sweep(name):
    """Yield each batch per GPU with its throughputs, by line and size."""
    model, length, kinds, batches = EXPERIMENTS[name]
    profile = whale.profile(model, seq_len=length)
    for samples in batches:
        rates = {line: [] for line in LINES}
        for size in SIZES:
            batch_size = samples * size
            plan = whale.plan(
                profile, cluster(kinds, size), batch_size=batch_size, runtime=RUNTIME, local_batch_norm=True
            )
            tuned = next(found.estimate for found in plan.baselines if found.name == "data parallel")
            times = (plan.estimate.step_time_s, tuned.step_time_s, flat_ring_s(profile, kinds, size, samples))
            for line, step_s in zip(LINES, times, strict=True):
                rates[line].append(batch_size / step_s)
            gains = " | ".join(f"{step_s / times[0]:.2f}" for step_s in times[1:])
            print(
                f"| {name} | {samples} | {size} | {batch_size / times[0]:,.0f} | {gains} | {plan.strategy} |",
                flush=True,
            )
        yield samples, rates


def panel(left, top, title, rates):
    most, width, height = max(max(found) for found in rates.values()), 220, 130
    parts = [f'<g transform="translate({left},{top})"><text y="-10" font-weight="bold">{title}</text>']
    parts.append(f'<path d="M0 0V{height}H{width}" fill="none" stroke="#999"/>')
    parts += [f'<text x="-5" y="{y}" text-anchor="end">{value:,.0f}</text>' for y, value in ((8, most), (height, 0))]
    places = [width * size / SIZES[-1] for size in SIZES]
    parts += [
        f'<text x="{x}" y="{height + 14}" text-anchor="middle">{n}</text>' for x, n in zip(places, SIZES, strict=True)
    ]
    for line, found in reversed(rates.items()):
        points = " ".join(f"{x:.1f},{height * (1 - rate / most):.1f}" for x, rate in zip(places, found, strict=True))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{LINES[line]}" stroke-width="2"/>')
    return "".join(parts) + "</g>"


def main(path):
    print("| Experiment | Batch per GPU | GPUs | Samples/s | Over tuned | Over flat ring | Plan |\n|" + " --- |" * 7)
    parts = [
        '<rect width="100%" height="100%" fill="white"/><text x="20" y="20">Predicted samples a second, by GPUs</text>'
    ]
    parts += [f'<text x="{300 + 170 * at}" y="20" fill="{LINES[line]}">{line}</text>' for at, line in enumerate(LINES)]
    for row, name in enumerate(EXPERIMENTS):
        for column, (samples, rates) in enumerate(sweep(name)):
            parts.append(panel(60 + 290 * column, 60 + 190 * row, f"{name}; {samples} per GPU", rates))
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="890" height="600" font-family="sans-serif" font-size="11">'
    Path(path).write_text("\n".join([head, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "paper.svg")
