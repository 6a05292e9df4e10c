"""The log that each stack would print for a recipe, in the lines of its own source."""

import json
import re

from whale.inputs import titan_models
from whale.inputs.architecture import Architecture
from whale.ir import records

_MEGATRON_NAMES = {"fp8_format": "fp8", "fp4_format": "fp4"}


def flags_of(argv):
    """Each flag's value, or True."""
    following = [*argv[1:], "--"]
    pairs = zip(argv, following, strict=True)
    return {flag[2:]: value.startswith("--") or value for flag, value in pairs if flag.startswith("--")}


def log_of(plan, recipe, step_s=None, peak_bytes=None):
    write = _megatron if recipe.stack == "Megatron-LM" else _titan
    return write(plan, flags_of(recipe.argv), step_s or plan.estimate.step_time_s, peak_bytes)


def _megatron(plan, flags, step_s, peak_bytes):
    values = {name.replace("-", "_"): value for name, value in flags.items()} | {"world_size": plan.devices_used}
    values["add_bias_linear"] = not values.pop("disable_bias_linear", False)
    if pattern := re.findall(r"\[(\d)\]\*(\d+)", values.get("moe_layer_freq", "")):
        values["moe_layer_freq"] = [int(mark) for mark, count in pattern for _ in range(int(count))]
    lines = ["-" * 24 + " arguments " + "-" * 24]
    lines += [f"  {_MEGATRON_NAMES.get(k, k)} {'.' * (48 - len(k))} {value}" for k, value in sorted(values.items())]
    for step, slowness in ((10, 3), (20, 1.2), (30, 1), (40, 1), (50, 1.5), (60, 1)):
        lines.append(
            f" [2026-03-02 10:00:{step - 1}] iteration {step:8d}/{100:8d} | consumed samples: {step * 32:12d}"
            f" | elapsed time per iteration (ms): {1000 * step_s * slowness:.4f} | learning rate: 3.000000E-04 | "
            f"global batch size: {plan.batch_size:5d} | lm loss: 7.160607E+00 | number of nan iterations:   0 |"
        )
    for stage in plan.stages:
        size = (peak_bytes or stage.estimate.memory.peak_bytes) / 2**20
        lines.append(
            f"[Rank {stage.devices[0]}] (after 10 iterations) memory (MB) | allocated: 1.0 | max allocated: 2.0 | "
            f"reserved: {size} | max reserved: {size}"
        )
    return "\n".join(lines) + "\n"


def _titan(plan, flags, step_s, peak_bytes):
    def degree(name):
        return int(flags.get(f"parallelism.{name}_degree", 1))

    model = records.from_json(Architecture, plan.model.architecture, "")
    name, flavor, local = flags["model.name"], flags["model.flavor"], int(flags["training.local_batch_size"])
    shape = titan_models.FLAVORS[name].get(flavor) or titan_models.arguments_of(model)
    arguments = shape | titan_models.constants_of(model)  # which the recipe's module sets before torchtitan prints them
    config = {key.rpartition(".")[2]: value for key, value in flags.items()}
    lines = [
        f"Running with configs: {json.dumps(config, indent=2)}",
        f"Building device mesh with parallelism: pp={degree('pipeline_parallel')}, "
        f"dp_replicate={degree('data_parallel_replicate')}, dp_shard={degree('data_parallel_shard')}, "
        f"cp={degree('context_parallel')}, tp={degree('tensor_parallel')}, ep={degree('expert_parallel')}, "
        f"etp={degree('expert_tensor_parallel')}",
        f"Building {name} {flavor}with {json.dumps(arguments, indent=2)}",
        "CUDA capacity: NVIDIA H100 80GB HBM3 with 79.19GiB memory",
        f"Trainer is initialized with local batch size {local}, global batch size {plan.batch_size}, "
        f"gradient accumulation steps 1, sequence length {flags['training.seq_len']}, total steps 100 (warmup 10)",
    ]
    if "float8" in flags.get("model.converters", ""):
        lines.append("Float8 tensorwise scaled training active")
    if schedule := config.get("pipeline_parallel_schedule"):
        count, stages = local // int(config["pipeline_parallel_microbatch_size"]), len(plan.stages)
        lines.append(f"Using pipeline schedule {schedule} with {count} microbatches and {stages} stages.")
    size = (peak_bytes or plan.estimate.peak_memory_bytes) / 2**30
    for step, slowness in ((1, 40), (10, 1.2), (20, 1), (30, 1)):
        rate = round(plan.batch_size * plan.seq_len / plan.devices_used / step_s / slowness)
        lines.append(
            f"\x1b[31mstep: {step:2}  \x1b[32mloss:  9.12345  \x1b[38;2;180;60;0mgrad_norm:  1.2345  "
            f"\x1b[38;2;54;234;195mmemory: {size:5.2f}GiB(47.19%)  \x1b[34mtps: {rate:,}  \x1b[36mtflops: 325.20"
        )
    return "".join(f"[rank0]:[titan] 2026-03-02 10:37:01,391 - root - INFO - {line}\n" for line in lines)
