"""Three published runs on wiring that no fit has: tp across nodes, and T4s on PCIe. They are from vTrain and AMP."""

from collections.abc import Iterator

import whale
from benchmarks.accuracy.runs import own_database


def _gpt(layers: int, width: int, heads: int, length: int) -> dict:
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": length}
    return {"model_type": "gpt2", "vocab_size": 51200, **sizes}


_A100S = {"device": "A100-80GB", "devices": 8, "count": 8, "network": "800 Gbit/s"}
_T4S = {"device": "T4", "devices": 4, "count": 4, "network": "50 Gbit/s"}
# The model, its nodes, the batch, the strategy, and the measured seconds. The heads and the vocabulary are assumed.
RUNS = (
    (_gpt(30, 3072, 32, 2048), _A100S, 512, "dp=4,tp=16,micro_batch_size=16,recompute=full", 10.7),
    (_gpt(24, 1024, 16, 1024), _T4S, 32, "dp=4,pp=4,micro_batch_size=1", 1.20),
    (_gpt(24, 1024, 16, 1024), _T4S, 32, "dp=2,tp=2,pp=4,micro_batch_size=1", 1.74),
)


def estimates() -> Iterator[tuple[str, float, float]]:
    with own_database():
        for config, nodes, batch_size, strategy, measured_s in RUNS:
            model = whale.profile(config, precision="mixed_float16")
            plan = whale.estimate(
                model, {"nodes": [nodes]}, batch_size=batch_size, strategy=strategy, runtime="megatron"
            )
            yield f"{nodes['device']}, {strategy}", plan.estimate.step_time_s, measured_s
