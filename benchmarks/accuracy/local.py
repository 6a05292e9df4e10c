"""Whale's own executor on this machine, against its estimates after `whale calibrate`.

None of these models is one that calibration runs. CPU devices of one process share one allocator, so memory is the
sum over a plan's devices. Only TensorFlow's BFC allocator counts bytes, so memory is measured in other processes than
time.
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

GPT = {"model_type": "gpt2", "vocab_size": 8000, "n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": 96}
PLANS = {
    "encoder": ["dp=1", "dp=2", "tp=2", "pp=2,micro_batch_size=4", "recompute=full", "dp=2,micro_batch_size=4"],
    "wide_head": ["dp=1", "dp=2", "tp=2", "micro_batch_size=32", "dp=2,zero=1", "pp=2,micro_batch_size=32"],
    "gpt": ["dp=1", "dp=2", "tp=2", "pp=2,micro_batch_size=2", "recompute=selective", "dp=2,zero=3"],
    "deep": [
        "dp=1",
        "dp=2",
        "tp=2",
        "pp=2,micro_batch_size=64,schedule=gpipe",
        "dp=2,zero=2,micro_batch_size=64",
        "micro_batch_size=64",
    ],
}
STEPS = 7


def model_and_batch(name: str) -> tuple:
    import keras
    import tensorflow as tf

    from benchmarks import workloads

    def deep() -> keras.Model:
        model = keras.Sequential([keras.Input((1024,)), *(keras.layers.Dense(1024, "tanh") for _ in range(16))])
        model.compile("adam", "mse")
        return model

    if name == "deep":
        return deep, (tf.random.normal((256, 1024)),) * 2
    if name == "gpt":
        return GPT, (tf.random.uniform((16, 96), maxval=8000, dtype=tf.int32),) * 2
    return getattr(workloads, name), next(iter(getattr(workloads, f"{name}_data")()))


def measure(what: str, name: str, strategies: list[str]) -> list[tuple[float, float]]:
    """For each strategy, the predicted and the measured step time or peak memory."""
    import whale

    whale.use_cpu_devices(2)
    import tensorflow as tf

    build, batch = model_and_batch(name)
    found = []
    for strategy in strategies:
        gc.collect()
        before = tf.config.experimental.get_memory_info("CPU:0")["current"] if what == "memory" else 0
        model = whale.parallelize(build, "local:2", strategy=strategy)
        model.train_on_batch(*batch)
        figures = []
        for _ in range(STEPS if what == "time" else 3):
            if what == "memory":
                tf.config.experimental.reset_memory_stats("CPU:0")
            start = time.perf_counter()
            model.train_on_batch(*batch)
            seconds = time.perf_counter() - start
            figures.append(
                seconds if what == "time" else tf.config.experimental.get_memory_info("CPU:0")["peak"] - before
            )
        meshes = {stage.devices: stage.estimate.memory.peak_bytes for stage in model.plan.stages}
        peak_bytes = sum(len(devices) * size for devices, size in meshes.items())
        found.append((model.plan.estimate.step_time_s if what == "time" else peak_bytes, statistics.median(figures)))
        del model
    return found


def in_a_process(what: str, name: str, strategies: list[str], environment: dict[str, str]) -> list[list[float]]:
    counting = {"TF_CPU_ALLOCATOR_USE_BFC": "true"} if what == "memory" else {}
    command = [sys.executable, "-m", __spec__.name, what, name, *strategies]
    return json.loads(subprocess.check_output(command, env=os.environ | environment | counting))


def run(kinds: tuple[str, ...] = ("time", "memory")) -> dict[str, list[list[float]]]:
    """Calibrate in a database of its own, and print each plan's figures."""
    found: dict[str, list[list[float]]] = {what: [] for what in kinds}
    with tempfile.TemporaryDirectory() as home:
        environment = {"WHALE_HOME": home, "WHALE_DATABASE_URL": ""}
        if "time" in kinds:
            command = [sys.executable, "-m", "whale", "calibrate"]
            subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.DEVNULL)
        for what in kinds:
            unit, scale = ("ms", 1e3) if what == "time" else ("MiB", 2**-20)
            for name, strategies in PLANS.items():
                pairs = in_a_process(what, name, strategies, environment)
                found[what] += pairs
                for strategy, (predicted, measured) in zip(strategies, pairs, strict=True):
                    figures = f"predicted {predicted * scale:6.0f} {unit}, measured {measured * scale:6.0f}"
                    print(f"{name:<10}{strategy:<42}{figures}{predicted / measured - 1:+7.0%}", flush=True)
    return found


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], sys.argv[3:])))
