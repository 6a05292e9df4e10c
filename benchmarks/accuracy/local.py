"""Whale's own executor on this machine, against its estimates after `whale calibrate`.

None of these models is one that calibration runs. CPU devices of one process share one allocator, so memory is the
sum over a plan's devices. Only TensorFlow's BFC allocator counts bytes, so everything here runs with it.
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from timeit import timeit

CONFIGS = {
    "gpt": {"model_type": "gpt2", "vocab_size": 8000, "n_layer": 2, "n_embd": 256, "n_head": 4, "n_positions": 96},
    "llama": {
        "model_type": "llama",
        "vocab_size": 2000,
        "num_hidden_layers": 2,
        "hidden_size": 384,
        "num_attention_heads": 6,
        "intermediate_size": 1024,
    },
}
PLANS = {
    "llama": ["dp=1", "dp=2", "tp=2", "pp=2,micro_batch_size=4", "recompute=full", "dp=2,micro_batch_size=4"],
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
MEMORY_STEPS, TIMED_STEPS = 3, 7
COUNTING = {"TF_CPU_ALLOCATOR_USE_BFC": "true"}


def model_and_batch(name: str) -> tuple:
    import keras
    import tensorflow as tf

    from benchmarks import workloads

    depth, rows = (16, 256) if name == "deep" else (32, 8)

    def deep() -> keras.Model:
        model = keras.Sequential([keras.Input((1024,)), *(keras.layers.Dense(1024, "tanh") for _ in range(depth))])
        model.compile("adam", "mse")
        return model

    if name in ("deep", "deeper"):
        return deep, (tf.random.normal((rows, 1024)),) * 2
    if name in CONFIGS:
        return CONFIGS[name], (tf.random.uniform((16, 96), maxval=2000, dtype=tf.int32),) * 2
    return getattr(workloads, name), next(iter(getattr(workloads, f"{name}_data")()))


def measure(name: str, strategies: list[str]) -> list[dict[str, tuple[float, float]]]:
    """For each strategy, the predicted and the measured step time and peak memory."""
    import whale

    whale.use_cpu_devices(2)
    import keras
    import tensorflow as tf

    build, batch = model_and_batch(name)
    found, steps = [], []
    for strategy in strategies:
        gc.collect()
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        settings = dict(item.partition("=")[::2] for item in strategy.split(","))
        keras.config.set_dtype_policy("float32" if settings.pop("float16", None) is None else "mixed_float16")
        model = whale.parallelize(build, "local:2", strategy=settings, seq_len=96 if name in CONFIGS else None)
        model.train_on_batch(*batch)
        peaks = []
        for _ in range(MEMORY_STEPS):
            tf.config.experimental.reset_memory_stats("CPU:0")
            model.train_on_batch(*batch)
            peaks.append(tf.config.experimental.get_memory_info("CPU:0")["peak"] - before)
        meshes = {stage.devices: stage.estimate.memory.peak_bytes for stage in model.plan.stages}
        peak_bytes = sum(len(devices) * size for devices, size in meshes.items())
        found.append({"memory": (peak_bytes, statistics.median(peaks))})
        if name in PLANS:  # the memory savers' models are not timed
            steps.append((model.plan.estimate.step_time_s, partial(model.train_on_batch, *batch)))
        del model
    # The plans take turns, so that a slow spell of the machine does not fall on one of them.
    rounds = [[timeit(step, number=1) for _, step in steps] for _ in range(TIMED_STEPS)]
    for figures, (predicted_s, _), times in zip(found, steps, zip(*rounds, strict=True), strict=False):
        figures["time"] = (predicted_s, statistics.median(times))
    return found


def in_a_process(name: str, strategies: list[str], environment: dict[str, str]) -> list[dict[str, list[float]]]:
    command = [sys.executable, "-m", __spec__.name, name, *strategies]
    return json.loads(subprocess.check_output(command, env=os.environ | COUNTING | environment))


def run() -> list[dict[str, list[float]]]:
    """Calibrate in a database of its own, and print each plan's figures."""
    found = []
    with tempfile.TemporaryDirectory() as home:
        environment = {"WHALE_HOME": home, "WHALE_DATABASE_URL": ""}
        command = [sys.executable, "-m", "whale", "calibrate"]
        subprocess.run(command, env=os.environ | COUNTING | environment, check=True, stdout=subprocess.DEVNULL)
        print(f"{'Predicted and measured':<52}{'ms':>14}{'MiB':>21}")
        for name, strategies in PLANS.items():
            for strategy, figures in zip(strategies, in_a_process(name, strategies, environment), strict=True):
                found.append(figures)
                pairs = zip((figures["time"], figures["memory"]), (1e3, 2**-20), strict=True)
                cells = "".join(f"{a * scale:7.0f}{b * scale:7.0f}{a / b - 1:+7.0%}" for (a, b), scale in pairs)
                print(f"{name:<10}{strategy:<42}{cells}", flush=True)
    return found


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2:])))
