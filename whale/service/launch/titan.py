"""The arguments of torchtitan's trainer."""

from __future__ import annotations

from math import isclose, log

from whale.inputs import titan_models
from whale.inputs.architecture import Architecture
from whale.ir.stacks import titan_flags
from whale.service.launch.job import (
    LOG_STEPS,
    Flags,
    Job,
    Launch,
    Places,
    as_argv,
    checkpoint_steps,
    refuse,
    refuse_stretch,
)

STACK, VERSION = "torchtitan", "0.2.2"

_OWN_FLAVOR, _OWN_MODULE = "whale", "whale_flavor"
# The table of each model's flavors, and the class of its entries where Whale can add one of any size.
_TABLES = {
    "llama3": ("llama3_args", "TransformerModelArgs"),
    "llama4": ("llama4_args", None),
    "qwen3": ("qwen3_args", "Qwen3ModelArgs"),
    "deepseek_v3": ("deepseekv3_args", "DeepSeekV3ModelArgs"),
    "gpt_oss": ("gptoss_configs", None),
}
_GATE_SLOPE = 1.702
# By the schedule, and whether it is interleaved.
_SCHEDULES = {
    ("1f1b", False): "1F1B",
    ("gpipe", False): "GPipe",
    ("1f1b", True): "Interleaved1F1B",
    ("zero_bubble", True): "InterleavedZeroBubble",
}
_CONVERTERS = {"fp8": "float8", "mxfp8": "mx"}


def launch(job: Job, places: Places) -> Launch:
    model, notes = job.model, []
    name = titan_models.NAMES.get(model.family, "")
    refuse(STACK, {f"a {model.family} model": not name}, "Plan for megatron-core.")
    refuse(STACK, {"multi-token prediction": model.mtp_layers}, "Plan for megatron-core.")
    flavor = titan_models.flavor_of(model)
    refuse(STACK, {} if flavor else _new_flavor_lacks(name, model, job.plan.seq_len or 0), "Plan for megatron-core.")
    refuse(STACK, _constants_lack(name, model, job.plan.seq_len or 0), "Change that in the config.")
    refuse_stretch(STACK, _lacks_stretch(name, model))
    files = {f"{_OWN_MODULE}.py": _flavor_module(name, flavor, model)}
    flags: Flags = {"--model.name": name, "--model.flavor": flavor or _OWN_FLAVOR}
    flags["--experimental.custom_import"] = _OWN_MODULE
    refuse(STACK, _plan_lacks(job))
    if not places.data or not places.tokenizer:
        notes.append("Without --data and --tokenizer, the command uses the small samples in torchtitan's clone.")
    if not _is_compiled(job):
        notes.append("Under zero_bubble nothing is compiled, so it needs more time and memory than predicted.")
    flags |= _parallelism(job) | _pipeline(job) | _kernels(job) | _training(job, places)
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    return Launch(STACK, VERSION, ("-m", "torchtitan.train"), as_argv(flags), env, files, tuple(notes))


def _new_flavor_lacks(name: str, model: Architecture, seq_len: int) -> dict[str, object]:
    is_llama = name == "llama3"
    return {
        f"a {model.family} model of this size": not _TABLES[name][1],
        "biases": model.qkv_bias or model.output_bias or model.feedforward_bias,
        f"the activation {model.activation}": model.activation != "silu",
        "a sliding window": model.sliding_window and model.sliding_window < seq_len,
        "tied embeddings in this family": model.tied and name != "qwen3",
        "heads that do not divide the width evenly": is_llama and model.heads * model.head_dim != model.hidden,
        "dense layers among routed ones": name == "qwen3" and model.dense_layers,
    }


def _constants_lack(name: str, model: Architecture, seq_len: int) -> dict[str, object]:
    """What torchtitan's code fixes, in a model that has its weights' shapes."""
    unrotated, layers = model.unrotated_layers, range(model.layers)
    every = unrotated[1] if unrotated[1:] else model.layers
    has_chunks = model.attention_chunk and model.attention_chunk < seq_len
    return {
        "use_qk_norm": model.qk_norm == "rotated",
        "attention's temperature": model.temperature and model.temperature_step <= seq_len,
        "these no_rope_layers": unrotated and unrotated != tuple(layers[:: max(every, 2)]),
        "these layers with chunks": has_chunks and (not unrotated or model.full_attention_layers != unrotated),
        "these layers with a window": name == "gpt_oss" and model.full_attention_layers != tuple(layers[1::2]),
        "this gate's slope": model.gate_limit and model.gate_slope != _GATE_SLOPE,
    }


def _lacks_stretch(name: str, model: Architecture) -> bool:
    yarn = model.rope_yarn
    if model.rope_long or model.rope_linear_factor != 1 or (model.rope_llama3 and not name.startswith("llama")):
        return True
    if yarn and name == "gpt_oss":
        return yarn.truncate or not isclose(model.rope_amplitude, 1 + 0.1 * log(yarn.factor))
    return bool(yarn and not (name == "deepseek_v3" and yarn.truncate and isclose(model.rope_amplitude, 1)))


def _flavor_module(name: str, flavor: str | None, model: Architecture) -> str:
    """Python that gives a built-in flavor the model's constants, or adds one. It holds only numbers and our words."""
    table, kind = _TABLES[name]
    lines = [f"from torchtitan.models.{name} import {table if flavor else f'{kind}, {table}'}"]
    arguments = titan_models.constants_of(model) if flavor else titan_models.arguments_of(model)
    values = {key: repr(value) for key, value in arguments.items()}
    for key, (module, record) in {
        "moe_args": ("moe", "MoEArgs"),
        "rope_scaling_args": (f"{name}.model.args", "RoPEScalingArgs"),
    }.items():
        if key in values:
            lines.append(f"from torchtitan.models.{module} import {record}")
            values[key] = f"{record}(**{values[key]})"
    start = f'vars({table}["{flavor}"]).update(' if flavor else f'{table}["{_OWN_FLAVOR}"] = {kind}('
    lines += ["", start, *(f"    {key}={value}," for key, value in values.items()), ")"]
    return "\n".join(lines) + "\n"


def _plan_lacks(job: Job) -> dict[str, object]:
    """What the flags below would pass over. `ir/stacks.py` has the rules on what goes together."""
    plan, has_schedule = job.plan, (job.plan.schedule, job.interleave > 1) in _SCHEDULES
    return {
        f"schedule={plan.schedule} with interleave={job.interleave}": job.pp > 1 and not has_schedule,
        "these cuts": job.pp > 1 and titan_flags(job.blocks, job.interleave) is None,
        "zero=1": plan.zero == 1,
        "a shard_group that cp does not divide": job.shard_group % job.cp,
        "cp_mode=all_to_all": job.cp > 1 and plan.cp_mode != "ring",
        "offload=optimizer": plan.offload == "optimizer",
        "recompute_blocks": plan.recompute != "none" and (plan.recompute_blocks or max(job.blocks)) < max(job.blocks),
        f"recomputing only the {job.runtime.selective}": plan.recompute == "selective"
        and job.runtime.selective != "ops",
        "standard attention": plan.attention != "flash",
        str(plan.precision): plan.precision not in ("float32", "mixed_bfloat16", *_CONVERTERS),
    }


def _parallelism(job: Job) -> Flags:
    plan = job.plan
    shards = job.shard_group // job.cp if plan.zero else 1  # the weights are always sharded over cp as well
    degrees: Flags = {
        "data_parallel_replicate_degree": job.dp // shards,
        "data_parallel_shard_degree": shards,
        "fsdp_reshard_after_forward": {2: "never", 3: "always"}.get(plan.zero),
        "tensor_parallel_degree": job.tp,
        "enable_async_tensor_parallel": plan.tp_overlap and job.tp > 1,
        "context_parallel_degree": job.cp,
        "expert_parallel_degree": job.ep > 1 and job.ep,
        "expert_tensor_parallel_degree": job.ep > 1 and job.etp,
        "pipeline_parallel_degree": job.pp,
    }
    return {
        "--training.seq_len": plan.seq_len,
        "--training.global_batch_size": plan.batch_size,
        # A pipeline cuts a replica's batch up itself. Without one, the trainer accumulates gradients.
        "--training.local_batch_size": plan.batch_size // job.dp if job.pp > 1 else job.micro_batch_size,
        **{f"--parallelism.{key}": value for key, value in degrees.items()},
    }


def _pipeline(job: Job) -> Flags:
    if job.pp == 1 or not (cuts := titan_flags(job.blocks, job.interleave)):
        return {}
    values = dict(zip(("first_stage_less_layers", "last_stage_less_layers", "layers_per_stage"), cuts, strict=True))
    schedule = {"schedule": _SCHEDULES[job.plan.schedule, job.interleave > 1], "microbatch_size": job.micro_batch_size}
    return {f"--parallelism.pipeline_parallel_{key}": value for key, value in (schedule | values).items()}


def _is_compiled(job: Job) -> bool:
    return job.pp == 1 or job.plan.schedule != "zero_bubble"


def _kernels(job: Job) -> Flags:
    plan = job.plan
    flags: Flags = {
        "--activation_checkpoint.mode": plan.recompute,
        "--activation_checkpoint.selective_ac_option": plan.recompute == "selective" and "op",
        "--training.enable_cpu_offload": plan.offload == "all",
        "--training.mixed_precision_param": "float32" if plan.precision == "float32" else "bfloat16",
        "--compile.enable": _is_compiled(job),
    }
    if kind := _CONVERTERS.get(plan.precision or ""):
        converters = [f"quantize.linear.{kind}"]
        flags[f"--quantize.linear.{kind}.filter_fqns"] = "output,router.gate" if job.model.experts else "output"
        if job.model.experts:
            converters.append(f"quantize.grouped_mm.{kind}")
            flags[f"--quantize.grouped_mm.{kind}.fqns"] = "experts"
        flags["--model.converters"] = ",".join(converters)
    if kind == "float8" and plan.zero:
        flags["--quantize.linear.float8.enable_fsdp_float8_all_gather"] = True
        flags["--quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp"] = True
    return flags


def _training(job: Job, places: Places) -> Flags:
    flags: Flags = {
        "--training.steps": job.steps,
        "--optimizer.lr": 3e-4,
        "--lr_scheduler.warmup_steps": min(2000, job.steps // 10),
        "--training.dataset": "c4" if places.data else "c4_test",
        "--training.dataset_path": places.data,
        "--model.hf_assets_path": places.tokenizer,
        "--metrics.log_freq": LOG_STEPS,
        "--job.print_config": True,
    }
    if folder := places.checkpoint_dir:
        flags |= {"--job.dump_folder": folder, "--checkpoint.enable": True}
        flags["--checkpoint.interval"] = checkpoint_steps(job.plan)
    return flags
