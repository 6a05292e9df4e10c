"""Runs under WHALE_STACKS_PYTHON, which has torch, megatron-core 0.16.1 and torchtitan 0.2.2. It imports nothing of
Whale's.

It reads a list of recipes on standard input, and writes what each stack makes of each, or its complaint.
"""

import dataclasses
import importlib
import json
import sys
import traceback
import warnings
from unittest import mock

import torch

# The flags that Megatron-LM's trainer defines itself. All others are made from the fields of its config.
TRAINER_FLAGS = """seq_length max_position_embeddings untie_embeddings_and_output_weights swiglu position_embedding_type
group_query_attention use_rope_scaling rope_scaling_factor global_batch_size micro_batch_size use_distributed_optimizer
overlap_grad_reduce overlap_param_gather train_iters lr min_lr lr_decay_style lr_warmup_iters adam_beta2 weight_decay
tokenizer_type vocab_size mock_data no_create_attention_mask_in_dataloader eval_iters eval_interval log_interval
log_throughput optimizer_cpu_offload use_precision_aware_optimizer rotary_base grad_reduce_in_bf16 use_megatron_fsdp
ckpt_format data_parallel_sharding_strategy no_gradient_accumulation_fusion""".split()  # noqa: SIM905
FIELDS = {
    "norm_epsilon": "layernorm_epsilon",
    "num_experts": "num_moe_experts",
    "fp8_format": "fp8",
    "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
    "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank": "virtual_pipeline_model_parallel_size",
}


def megatron(recipe):
    from megatron.core import parallel_state
    from megatron.core.num_microbatches_calculator import ConstantNumMicroBatchesCalculator
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

    given = {}
    for flag, value in zip(recipe["argv"], [*recipe["argv"][1:], "--"], strict=True):
        if flag.startswith("--"):
            name = flag[2:].replace("-", "_")
            given[FIELDS.get(name, name)] = value.startswith("--") or (
                eval(value) if value[0] in "(0123456789" else value
            )
    kind = MLATransformerConfig if given.get("multi_latent_attention") else TransformerConfig
    given["add_bias_linear"] = not given.pop("disable_bias_linear", False)
    if "recompute_modules" in given:
        given["recompute_modules"] = [given["recompute_modules"]]
    names = {field.name for field in dataclasses.fields(kind)}
    assert given.keys() <= names.union(TRAINER_FLAGS), given.keys() - names.union(TRAINER_FLAGS)
    config = kind(**{name: given[name] for name in names & given.keys()}, pipeline_dtype=torch.bfloat16)
    tp, pp, cp = config.tensor_model_parallel_size, config.pipeline_model_parallel_size, config.context_parallel_size
    world, turns = recipe["nodes"] * recipe["devices_per_node"], config.virtual_pipeline_model_parallel_size
    dp, spare = divmod(world, tp * pp * cp)
    count = ConstantNumMicroBatchesCalculator(given["global_batch_size"], given["micro_batch_size"], dp, False, 0).get()
    places = [(turn, rank) for turn in (range(turns) if turns else [None]) for rank in range(pp)]
    blocks = []
    parallel_state.set_virtual_pipeline_model_parallel_world_size(turns)
    for turn, rank in places:
        parallel_state.set_pipeline_model_parallel_rank(rank)  # which a layout asks, in place of the argument
        blocks.append(get_num_layers_to_build(config, vp_stage=turn, pp_rank=rank))
    # What Megatron checks only in its trainer, or once its processes have started.
    ep, etp = config.expert_model_parallel_size, config.expert_tensor_parallel_size
    assert not spare and sum(blocks) == config.num_layers
    assert not turns or (pp > 1 and count % pp == 0)
    assert given["seq_length"] % ((2 * cp if cp > 1 else 1) * (tp if config.sequence_parallel else 1)) == 0
    assert given["max_position_embeddings"] >= given["seq_length"] and config.ffn_hidden_size % tp == 0
    assert tp * cp == 1 or recipe["env"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert config.sequence_parallel or not config.tp_comm_overlap
    assert config.cp_comm_type != "a2a" or config.num_query_groups % (tp * cp) == 0
    assert "use_distributed_optimizer" in given or not given.keys() & {"overlap_param_gather", "optimizer_cpu_offload"}
    if config.num_moe_experts:
        assert config.num_moe_experts % ep == 0 and world % (ep * etp * pp) == 0
        assert config.moe_ffn_hidden_size % etp == 0 and (tp == 1 or config.sequence_parallel)
    return {"dp": dp, "blocks": blocks, "micro_batches": count}


def titan(recipe):
    from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims
    from torchtitan.distributed.pipeline_parallel import generate_llm_fqn_per_model_part
    from torchtitan.protocols.train_spec import get_train_spec

    config = ConfigManager().parse_args(recipe["argv"])
    given, training = config.parallelism, config.training
    dims = ParallelDims(
        dp_replicate=given.data_parallel_replicate_degree,
        dp_shard=given.data_parallel_shard_degree,
        cp=given.context_parallel_degree,
        tp=given.tensor_parallel_degree,
        pp=given.pipeline_parallel_degree,
        ep=given.expert_parallel_degree,
        etp=given.expert_tensor_parallel_degree,
        world_size=recipe["nodes"] * recipe["devices_per_node"],
    )
    for text in recipe["files"].values():
        exec(text, {})
    spec = get_train_spec(config.model.name)
    model = spec.model_args[config.model.flavor]
    model.update_from_config(config)
    dp, blocks = dims.dp_replicate * dims.dp_shard, [model.n_layers]
    count, spare = divmod(training.global_batch_size, training.local_batch_size * dp)
    # What torchtitan checks only once its processes have started.
    assert not spare and training.seq_len % dims.seq_len_divisor == 0
    assert model.n_heads % dims.tp == 0 and (getattr(model, "n_kv_heads", None) or model.n_heads) % dims.tp == 0
    assert dims.fsdp_enabled or dims.dp_replicate in (1, dims.world_size)
    assert dims.ep == 1 or (
        model.moe_args.num_experts % dims.ep == 0 and dims.dp_shard * dims.cp * dims.tp % (dims.ep * dims.etp) == 0
    )
    if dims.pp > 1:
        assert spec.pipelining_fn and training.local_batch_size % given.pipeline_parallel_microbatch_size == 0
        count *= training.local_batch_size // given.pipeline_parallel_microbatch_size
        ends = given.pipeline_parallel_first_stage_less_layers, given.pipeline_parallel_last_stage_less_layers
        is_single = issubclass(get_schedule_class(given.pipeline_parallel_schedule), PipelineScheduleSingle)
        each = given.pipeline_parallel_layers_per_stage
        stages = -(-(model.n_layers + sum(ends)) // each) if each else dims.pp * (1 if is_single else 2)
        assert stages % dims.pp == 0 and is_single == (stages == dims.pp)
        assert count >= dims.pp or given.pipeline_parallel_schedule != "1F1B"
        assert is_single or count % max(1, count // dims.pp) == 0
        parts = generate_llm_fqn_per_model_part(stages, model.n_layers, *ends)
        blocks = [sum(name.startswith("layers.") for name in part) for part in parts]
    with torch.device("meta"):
        built = spec.model_cls(model)
    return {
        "dp": dp,
        "blocks": blocks,
        "micro_batches": count,
        "parameters": sum(p.numel() for p in built.parameters()),
    }


def constants(recipe):
    """What torchtitan's model of two blocks is built with."""
    from torchtitan.config import ConfigManager
    from torchtitan.protocols.train_spec import get_train_spec

    config = ConfigManager().parse_args(recipe["argv"])
    exec(recipe["files"][f"{config.experimental.custom_import}.py"], {})
    spec = get_train_spec(config.model.name)
    model = dataclasses.replace(spec.model_args[config.model.flavor], n_layers=2)
    model.update_from_config(config)
    with torch.device("meta"):
        built = spec.model_cls(model)
    if hasattr(built, "rope_cache"):
        cos, _, sin, _ = built._precompute_rope_cache()[1].chunk(4)
        turned = torch.complex(cos, sin)
    elif hasattr(built, "_precompute_freqs_cis"):
        turned = built._precompute_freqs_cis()[1]
    else:
        turned = sys.modules[type(built).__module__].precompute_freqs_cis(model)[1]
    block = built.layers["0"]
    scale = getattr(block.attention, "softmax_scale", None)
    return {"frequencies": turned.angle().tolist(), "norm_eps": block.ffn_norm.eps, "score_scale": scale}


def checked(recipe):
    try:
        return (titan if recipe["stack"] == "torchtitan" else megatron)(recipe)
    except (Exception, SystemExit):
        return {"complaint": traceback.format_exc(limit=-2)}


def import_titan():
    """With stand-ins for the kernels and the data, which no check uses. torch itself must not take those for real."""
    import torch._inductor.compile_fx
    import torch._inductor.runtime.autotune_cache
    import torch.nn.attention.flex_attention
    import torch.utils.flop_counter  # noqa: F401

    unused = ["triton", "triton.language", "datasets", "datasets.distributed", "tokenizers", "torch.utils.tensorboard"]
    sys.modules |= {name: mock.MagicMock() for name in (*unused, "torchdata", "torchdata.stateful_dataloader")}
    sys.modules["torchdata.stateful_dataloader"].StatefulDataLoader = type("StatefulDataLoader", (), {})
    for name in ("llama3", "llama4", "qwen3", "deepseek_v3", "gpt_oss"):
        importlib.import_module(f"torchtitan.models.{name}")
    del sys.modules["triton"], sys.modules["triton.language"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    recipes = json.load(sys.stdin)
    check = constants if sys.argv[1:] == ["constants"] else checked
    if check is constants or any(recipe["stack"] == "torchtitan" for recipe in recipes):
        import_titan()
    print("\n" + json.dumps([check(recipe) for recipe in recipes]))
