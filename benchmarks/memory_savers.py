"""How much memory each saver really saves, against what the cost model says. Target: within 15%.

CPU devices of one process share one allocator, so both figures are sums over a plan's devices. Each run has a process
of its own. Offload is left out: on a CPU it changes only the placement, which the tests check.
"""

import json
import os
import subprocess
import sys

# Each saver, the model on which it matters, the strategy without it, and what it adds.
CASES = [
    ("gradient accumulation", "encoder", "dp=1", "micro_batch_size=8"),
    ("selective recomputation", "encoder", "dp=1", "recompute=selective"),
    ("full recomputation", "encoder", "dp=1", "recompute=full"),
    ("mixed precision", "encoder", "dp=1", "float16"),
    ("sequence parallelism", "encoder", "tp=2", "sequence_parallel=true"),
    ("1F1B over GPipe", "encoder", "pp=2,micro_batch_size=4,schedule=gpipe", "schedule=1f1b"),
    ("ZeRO 1", "deep", "dp=2,micro_batch_size=2", "zero=1"),
    ("ZeRO 2", "deep", "dp=2,micro_batch_size=2", "zero=2"),
    ("ZeRO 3", "deep", "dp=2,micro_batch_size=2", "zero=3"),
]


def measure(model_name: str, strategy: str) -> dict[str, int]:
    import whale

    whale.use_cpu_devices(2)
    import keras
    import tensorflow as tf
    import workloads

    def deep() -> keras.Model:
        model = keras.Sequential([keras.Input((1024,)), *(keras.layers.Dense(1024, "tanh") for _ in range(32))])
        model.compile("adam", "mse")
        return model

    settings = dict(item.partition("=")[::2] for item in strategy.split(","))
    if settings.pop("float16", None) is not None:
        keras.config.set_dtype_policy("mixed_float16")
    build = deep if model_name == "deep" else workloads.encoder
    batch = (tf.ones((8, 1024)),) * 2 if model_name == "deep" else next(iter(workloads.encoder_data()))
    model = whale.parallelize(build, "local:2", strategy=settings)
    model.train_on_batch(*batch)
    peaks = []
    for _ in range(3):
        tf.config.experimental.reset_memory_stats("CPU:0")
        model.train_on_batch(*batch)
        peaks.append(tf.config.experimental.get_memory_info("CPU:0")["peak"])
    predicted = sum(stage.estimate.memory.peak_bytes * len(stage.devices) for stage in model.plan.stages)
    return {"measured": sorted(peaks)[1], "predicted": predicted}


def main() -> None:
    found: dict[tuple[str, str], dict[str, int]] = {}
    environment = os.environ | {"TF_CPU_ALLOCATOR_USE_BFC": "true"}
    print(f"{'MiB':<25}{'measured':>20}{'predicted':>20}{'error of saving':>18}")
    for name, model, without, saver in CASES:
        runs = [(model, without), (model, f"{without},{saver}")]
        for run in (run for run in runs if run not in found):
            found[run] = json.loads(subprocess.check_output([sys.executable, __file__, *run], env=environment))
        measured, predicted = ([found[run][kind] / 2**20 for run in runs] for kind in ("measured", "predicted"))
        error = (predicted[0] - predicted[1]) / (measured[0] - measured[1]) - 1
        spans = "".join(f"{f'{before:.0f} to {after:.0f}':>20}" for before, after in (measured, predicted))
        print(f"{name:<25}{spans}{error:>+18.0%}", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if len(sys.argv) > 1 else main()
