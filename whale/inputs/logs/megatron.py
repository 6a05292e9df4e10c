"""Read what Megatron-LM prints: its table of arguments, a line for each few iterations, and its memory."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from whale.errors import InputError
from whale.inputs.logs.run import MOST_LAYERS, NUMBER, LoggedRun, steady_step_s, whole
from whale.ir.runtime import Selective

SIGNS = re.compile(r"elapsed time per iteration|(?:num_layers|hidden_size|micro_batch_size) +\.{3}|- arguments -")

_ARGUMENT = re.compile(r"(?<![\w.])([a-z]\w{0,60}+) ++\.{2,60}+ ++(\S.{0,8000}+)")
_ITERATION = re.compile(
    rf"iteration +(\d{{1,12}})/.{{0,200}}?elapsed time per iteration \((m?s)\): *{NUMBER}"
    r"(?:.{0,300}?global batch size: *(\d{1,10}) *\|)?"
)
_MEMORY = re.compile(rf"\[Rank (\d{{1,9}})\].{{0,100}}?memory \(MB\).{{0,200}}?max reserved: *{NUMBER}")
_VOCABULARY = re.compile(r"padded vocab \(size: \d+\).{0,60}?new size: (\d{1,9})")
_NEEDED = ["num_layers", "hidden_size", "num_attention_heads", "seq_length", "micro_batch_size", "global_batch_size"]
_NEEDED += ["tensor_model_parallel_size", "pipeline_model_parallel_size", "world_size"]
_ZERO = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_ALL_NODES = "Give the output of all nodes in one file: the first rank prints the arguments, and the last the times."


class _Arguments:
    def __init__(self, text: str) -> None:
        self._values: dict[str, set[str]] = defaultdict(set)
        for name, value in _ARGUMENT.findall(text):
            self._values[name].add(value.strip())
        if not self._values.get("world_size"):
            self._values["world_size"] = set(re.findall(r"using world size: (\d+)", text))

    def text(self, name: str) -> str:
        """Empty for None and False."""
        values = self._values.get(name) or {""}
        if len(values) > 1:
            raise InputError(f"it holds several runs, which differ in {name}. Give each run a file of its own.")
        return "" if (value := min(values)) in ("None", "False") else value

    def count(self, name: str, otherwise: int = 0, most: int = 2**31 - 1) -> int:
        return whole(name, self.text(name) or otherwise, least=0, most=most) or otherwise

    def number(self, name: str) -> float:
        return float(found[1]) if (found := re.fullmatch(NUMBER, self.text(name))) else 0.0


def read(text: str) -> LoggedRun:
    given = _Arguments(text)
    if missing := [name for name in _NEEDED if not given.count(name)]:
        what = "the table of arguments" if "num_layers" in missing and len(missing) > 5 else "the arguments"
        raise InputError(f"it lacks {what}: {', '.join(missing)}. {_ALL_NODES}")
    batch_size = given.count("global_batch_size")
    seconds = {
        int(step): float(time) / (1000 if unit == "ms" else 1)
        for step, unit, time, samples in _ITERATION.findall(text)
        if int(samples or batch_size) == batch_size  # not while the batch is ramped up
    }
    step_s = steady_step_s(seconds, f"They are the lines with 'elapsed time per iteration'. {_ALL_NODES}")
    reserved: dict[int, float] = {}
    for rank, mebibytes in _MEMORY.findall(text):
        reserved[int(rank)] = max(reserved.get(int(rank), 0), float(mebibytes) * 2**20)
    if not reserved:
        raise InputError("it lacks the memory: the lines with 'memory (MB)' and 'max reserved'. Give it unfiltered.")
    logged = _VOCABULARY.search(text)
    words = int(logged[1]) if logged else given.count("padded_vocab_size") or given.count("vocab_size")
    if not words:
        raise InputError("it lacks the vocabulary's size: vocab_size, or the line with 'padded vocab'.")
    is_unfused = given.text("attention_backend").endswith(("unfused", "local")) or (
        given.text("transformer_impl") == "local" and not given.text("use_flash_attn")
    )
    return LoggedRun(
        stack="megatron-core",
        config=_config(given, words),
        seq_len=given.count("seq_length"),
        batch_size=batch_size,
        precision=_precision(given),
        attention="standard" if is_unfused else "flash",
        strategy=_strategy(given),
        devices=given.count("world_size"),
        step_s=step_s,
        reserved_bytes=reserved,
        selective=_selective(given),
        narrow_gradients=bool(given.text("grad_reduce_in_bf16")),
    )


def _precision(given: _Arguments) -> str:
    if given.text("fp4"):
        return "nvfp4"
    if given.text("fp8"):
        return "mxfp8" if given.text("fp8_recipe").endswith("mxfp8") else "fp8"
    return "mixed_bfloat16" if given.text("bf16") else "mixed_float16" if given.text("fp16") else "float32"


def _selective(given: _Arguments) -> Selective | None:
    modules = set(re.findall(r"\w+", given.text("recompute_modules"))) - {"core_attn"}
    return None if not modules else "experts" if modules & {"moe", "mlp"} else "activations"


def _config(given: _Arguments, words: int) -> dict[str, Any]:
    hidden, heads = given.count("hidden_size"), given.count("num_attention_heads")
    layers, width = given.count("num_layers", most=MOST_LAYERS), given.count("ffn_hidden_size", 4 * hidden)
    groups = given.count("num_query_groups", heads) if given.text("group_query_attention") else heads
    config: dict[str, Any] = {
        "vocab_size": words,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "max_position_embeddings": given.count("max_position_embeddings", given.count("seq_length")),
        "tie_word_embeddings": not given.text("untie_embeddings_and_output_weights"),
    }
    is_gated, has_experts = bool(given.text("swiglu") or given.text("quick_geglu")), given.count("num_experts") > 0
    is_rotary = "rope" in given.text("position_embedding_type") or given.text("use_rotary_position_embeddings")
    if (
        given.text("is_hybrid_model")
        or given.text("experimental_attention_variant")
        or given.text("decoder_seq_length")
    ):
        raise InputError("its model has Mamba layers, linear attention or an encoder, which Whale cannot price.")
    if not (is_rotary or is_gated or has_experts) and groups == heads:
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop"), given.number("hidden_dropout"))
        dropouts["attn_pdrop"] = given.number("attention_dropout")
        return config | dropouts | {"model_type": "gpt2", "n_inner": width}
    config |= {
        "intermediate_size": width,
        "num_key_value_heads": groups,
        "mtp_num_layers": given.count("mtp_num_layers"),
    }
    config["head_dim"] = given.count("kv_channels", hidden // heads)
    if window := re.search(r"\d{1,9}", given.text("window_size")):
        config["sliding_window"] = int(window[0]) + 1
    if has_experts or given.text("multi_latent_attention"):
        return config | _routed(given, layers, width)
    if not is_gated:
        share = given.number("rotary_percent") or 1.0
        activation = "relu2" if given.text("squared_relu") else "gelu"
        return config | {"model_type": "nemotron", "hidden_act": activation, "partial_rotary_factor": share}
    if given.text("qk_layernorm"):
        return config | {"model_type": "qwen3"}
    if given.text("add_bias_linear"):
        return config | {"model_type": "llama", "attention_bias": True, "mlp_bias": True}
    return config | {"model_type": "mistral" if window else "qwen2" if given.text("add_qkv_bias") else "llama"}


def _routed(given: _Arguments, layers: int, width: int) -> dict[str, Any]:
    experts, expert_width = given.count("num_experts"), given.count("moe_ffn_hidden_size", width)
    shared = round(given.count("moe_shared_expert_intermediate_size") / expert_width)
    frequency = given.text("moe_layer_freq") or "1"
    if frequency.isdigit():
        dense = [layer for layer in range(layers) if layer % given.count("moe_layer_freq", 1)]
    else:
        dense = [layer for layer, mark in enumerate(re.findall(r"\d", frequency)) if mark == "0"]
    config = {"num_experts": experts or 2, "num_experts_per_tok": given.count("moe_router_topk", 2)}
    if given.text("multi_latent_attention"):
        return config | {
            "model_type": "deepseek_v3",
            "routed_scaling_factor": given.number("moe_router_topk_scaling_factor") or 1,
            "rope_scaling": _yarn(given),
            "moe_intermediate_size": expert_width,
            "n_shared_experts": shared,
            "first_k_dense_replace": len(dense) if experts else layers,
            "q_lora_rank": given.count("q_lora_rank") or None,
            "kv_lora_rank": given.count("kv_lora_rank", 32),
            "qk_nope_head_dim": given.count("qk_head_dim", 128),
            "qk_rope_head_dim": given.count("qk_pos_emb_head_dim", 64),
            "v_head_dim": given.count("v_head_dim", 128),
            "n_group": given.count("moe_router_num_groups", 1),
            "topk_group": given.count("moe_router_group_topk", 1),
        }
    if shared == 1:
        routed = [layer for layer in range(layers) if layer not in dense]
        sizes = {"intermediate_size": expert_width, "intermediate_size_mlp": width, "moe_layers": routed}
        return config | sizes | {"model_type": "llama4", "attention_chunk_size": None}
    if shared:
        raise InputError("its model has several shared experts and no latent attention, which Whale cannot price.")
    if given.text("qk_layernorm") or dense:
        sizes = {
            "moe_intermediate_size": expert_width,
            "mlp_only_layers": dense,
        }
        sizes["norm_topk_prob"] = not given.text("moe_router_pre_softmax")
        return config | sizes | {"model_type": "qwen3_moe"}
    family = "gpt_oss" if given.text("softmax_type") == "learnable" else "mixtral"
    return config | {"model_type": family, "intermediate_size": expert_width}


def _yarn(given: _Arguments) -> dict[str, Any] | None:
    factor = given.number("rotary_scaling_factor")
    if factor <= 1 or given.text("rope_type") == "rope":
        return None
    weights = {name: given.number(name) for name in ("mscale", "mscale_all_dim")}
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096, **weights}


def _strategy(given: _Arguments) -> dict[str, object]:
    tp, pp = given.count("tensor_model_parallel_size"), given.count("pipeline_model_parallel_size", most=MOST_LAYERS)
    cp, ep = given.count("context_parallel_size", 1), given.count("expert_model_parallel_size", 1)
    dp, spare = divmod(given.count("world_size"), tp * pp * cp)
    if spare or not dp:
        raise InputError(f"its world_size is no multiple of tp={tp} x pp={pp} x cp={cp}. Give the log unedited.")
    zero = 1 if given.text("use_distributed_optimizer") else 0
    if given.text("use_megatron_fsdp") or given.text("use_custom_fsdp"):
        zero = _ZERO.get(given.text("data_parallel_sharding_strategy"), zero)
    recompute, blocks = given.text("recompute_granularity") or "none", _blocks(given, pp)
    copies, is_by_block = (
        given.count("num_distributed_optimizer_instances", 1),
        given.text("recompute_method") == "block",
    )
    return {
        **{"dp": dp, "tp": tp, "pp": pp, "cp": cp, "ep": ep, "micro_batch_size": given.count("micro_batch_size")},
        "etp": given.count("expert_tensor_parallel_size", tp) if ep > 1 else None,
        "cp_mode": "all_to_all" if cp > 1 and re.search(r"a2a(?!\+)", given.text("cp_comm_type")) else None,
        "interleave": len(blocks) // pp,
        "layers": blocks if pp > 1 else None,
        "zero": 3 if given.text("use_torch_fsdp2") else zero,
        "shard_group": dp * cp // copies if copies > 1 else None,
        "sequence_parallel": tp > 1 and bool(given.text("sequence_parallel")),
        "tp_overlap": tp > 1 and bool(given.text("tp_comm_overlap")),
        "recompute": recompute,
        "recompute_blocks": given.count("recompute_num_layers", 1) if recompute == "full" and is_by_block else None,
        "offload": "optimizer" if given.text("optimizer_cpu_offload") else "none",
    }


def _blocks(given: _Arguments, pp: int) -> list[int]:
    """In each stage, in the model's order."""
    if layout := given.text("pipeline_model_parallel_layout"):
        # As in Et*3|(tt|)*29,mL. A count repeats the letter or the brackets before it.
        parts = re.findall(r"(\([^()]*\)|[^()*])(?:\*(\d{1,4}))?", layout)
        if sum(len(part) * int(count or 1) for part, count in parts) > 16 * MOST_LAYERS:
            raise InputError("its pipeline_model_parallel_layout is too long. Give the log unedited.")
        text = "".join(part.strip("()") * int(count or 1) for part, count in parts)
        return [sum(int(count or 1) for count in re.findall(r"t(?:\*(\d{1,4}))?", stage)) for stage in text.split("|")]
    layers = given.count("num_layers")
    turns = given.count("virtual_pipeline_model_parallel_size", most=MOST_LAYERS) or given.count(
        "num_virtual_stages_per_pipeline_rank", 1, most=MOST_LAYERS
    )
    ends = {at: given.count(f"decoder_{end}_pipeline_num_layers") for at, end in ((0, "first"), (pp - 1, "last"))}
    ends = {at: count for at, count in ends.items() if count}
    first, last = (bool(given.text(f"account_for_{end}_in_pipeline_split")) for end in ("embedding", "loss"))
    each = (layers + first + last - sum(ends.values())) // max(1, pp - len(ends))
    blocks = [ends.get(rank, each) // turns for rank in range(pp)] * turns
    blocks[0] -= first
    blocks[-1] -= last
    return blocks
