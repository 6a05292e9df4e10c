"""The arguments of Megatron-LM's pretrain_gpt.py."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from math import isclose, log, sqrt

from whale.costmodel.runtimes import runtime_of
from whale.inputs.architecture import Architecture, Llama3Scaling, Yarn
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

STACK, VERSION = "Megatron-LM", "0.16.1"

_PRECISIONS: dict[str | None, Flags] = {
    "float32": {},
    "mixed_float16": {"--fp16": True},
    "mixed_bfloat16": {"--bf16": True},
    "fp8": {"--bf16": True, "--fp8-format": "hybrid", "--fp8-recipe": "tensorwise"},
    "mxfp8": {"--bf16": True, "--fp8-format": "e4m3", "--fp8-recipe": "mxfp8"},
    "nvfp4": {"--bf16": True, "--fp4-format": "e2m1", "--fp4-recipe": "nvfp4"},
}
# By the activation, and whether the layer is gated.
_ACTIVATIONS: dict[tuple[str, bool], Flags] = {
    ("silu", True): {"--swiglu": True},
    ("relu2", False): {"--squared-relu": True},
    ("gelu", False): {},
    ("gelu_tanh", False): {},
}
_SHARDED = {2: "optim_grads", 3: "optim_grads_params"}
_MODULES = {"attention": ("core_attn",), "activations": ("layernorm", "moe_act"), "experts": ("layernorm", "moe")}
_QUICK_GELU_SLOPE = 1.702


def launch(job: Job, places: Places) -> Launch:
    plan, model, notes = job.plan, job.model, list[str]()
    refuse(STACK, _model_lacks(model, plan.seq_len or 0), "Plan for another runtime.")
    refuse(STACK, _plan_lacks(job))
    refuse_stretch(STACK, _lacks_stretch(model))
    if _needs_deepep(job):
        notes.append("The experts span several nodes, so the command dispatches tokens with DeepEP. Install that.")
    if not places.data:
        notes.append("The command trains on mock data. --data takes the prefix of what preprocess_data.py wrote.")
    flags = _model(model, plan.seq_len or 0) | _parallelism(job) | _savers(job) | _training(job, places)
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    if (job.tp > 1 or job.cp > 1) and plan.zero not in _SHARDED:
        env["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if plan.estimate.narrow_gradients and not flags["--grad-reduce-in-bf16"]:
        notes.append("The plan fits only with --grad-reduce-in-bf16, which rounds more. Add it if you accept that.")
    return Launch(STACK, VERSION, ("pretrain_gpt.py",), as_argv(flags), env, notes=tuple(notes))


def _model_lacks(model: Architecture, seq_len: int) -> dict[str, object]:
    all_biases = model.qkv_bias and model.output_bias and model.feedforward_bias
    activation = (model.activation, model.gated and model.family != "gpt2")
    return {
        "norms after attention and the feed-forward layer": model.norm_place != "before",
        "a parallel residual": model.parallel_residual,
        "capped scores or logits": model.score_cap or model.logit_cap,
        "scaled embeddings": model.embedding_scale != 1,
        "a scale of its own on attention's scores": model.score_scale and not model.key_value_rank,
        "one norm over all heads": model.qk_norm == "all_heads",
        "attention in chunks": model.attention_chunk and model.attention_chunk < seq_len,
        "attention's temperature": model.temperature and model.temperature_step <= seq_len,
        "a second rotary base": model.window_rope_theta,
        "a fractional rotary base or stretch": model.rope_theta % 1 or model.rope_linear_factor % 1,
        "biases on only some layers": (model.output_bias or model.feedforward_bias) and not all_biases,
        f"{'a gated' if activation[1] else 'a plain'} {model.activation} layer": activation not in _ACTIVATIONS,
        "this gate's slope": model.gate_limit and model.gate_slope != _QUICK_GELU_SLOPE,
    }


def _lacks_stretch(model: Architecture) -> bool:
    """The flags give only Llama 3.1's and DeepSeek's."""
    llama, yarn = model.rope_llama3, model.rope_yarn
    if llama:
        return llama != Llama3Scaling(llama.factor, 1, 4, 8192)
    if yarn:
        return not model.key_value_rank or yarn != Yarn(yarn.factor, 32, 1, 4096, truncate=True)
    return model.rope_long is not None


def _plan_lacks(job: Job) -> dict[str, object]:
    """What the flags below would pass over. `ir/stacks.py` has the rules on what goes together."""
    plan = job.plan
    return {
        f"schedule={plan.schedule}": plan.schedule != "1f1b" and job.pp > 1,
        "selective recomputation by op": plan.recompute == "selective" and job.runtime.selective not in _MODULES,
        "offload=all": plan.offload == "all",
        "selective recomputation of only some blocks": plan.recompute == "selective" and plan.recompute_blocks,
        "experts with biases that tp splits": job.model.experts and job.model.feedforward_bias and job.etp > 1,
        str(plan.precision): plan.precision not in _PRECISIONS,
    }


def _model(model: Architecture, seq_len: int) -> Flags:
    is_gpt2 = model.family == "gpt2"
    has_biases = is_gpt2 or model.feedforward_bias
    flags: Flags = {
        "--num-layers": model.layers,
        "--hidden-size": model.hidden,
        "--ffn-hidden-size": model.intermediate,
        "--num-attention-heads": model.heads,
        "--seq-length": seq_len,
        "--max-position-embeddings": max(model.positions, seq_len),
        "--normalization": "RMSNorm" if model.norm == "rms" and not is_gpt2 else "LayerNorm",
        "--norm-epsilon": model.norm_epsilon,
        "--apply-layernorm-1p": bool(model.norm_offset),
        "--disable-bias-linear": not has_biases,
        "--add-qkv-bias": model.qkv_bias and not has_biases,
        "--untie-embeddings-and-output-weights": not model.tied,
        "--hidden-dropout": model.dropout,
        "--attention-dropout": model.attention_dropout,
        "--init-method-std": model.initializer_stddev or None,
    }
    if model.gate_limit:
        flags |= {"--quick-geglu": True, "--glu-linear-offset": 1.0, "--activation-func-clamp-value": model.gate_limit}
    else:
        flags |= _ACTIVATIONS[model.activation, model.gated and not is_gpt2]
    if is_gpt2:
        return flags | {"--position-embedding-type": "learned_absolute"}
    flags |= {"--position-embedding-type": "rope", "--rotary-base": int(model.rope_theta)}
    flags |= _latent_attention(model) if model.key_value_rank else _attention(model)
    if model.mtp_layers:
        flags |= {"--mtp-num-layers": model.mtp_layers, "--mtp-loss-scaling-factor": model.mtp_loss_weight}
    return flags | (_experts(model) if model.experts else {})


def _attention(model: Architecture) -> Flags:
    is_grouped, window = model.key_value_heads != model.heads, model.sliding_window
    llama = model.rope_llama3
    return {
        "--kv-channels": model.head_dim,
        "--group-query-attention": is_grouped,
        "--num-query-groups": is_grouped and model.key_value_heads,
        "--qk-layernorm": model.qk_norm == "head",
        "--qk-l2-norm": model.qk_norm == "rotated",
        "--softmax-type": model.sinks and "learnable",
        "--window-size": window and f"{window - 1},0",  # the keys before a query's own, and after it
        "--window-attn-skip-freq": window and _pattern(model, model.full_attention_layers, 0),
        "--rotary-percent": model.rope_dim != model.head_dim and model.rope_dim / model.head_dim,
        "--rotary-interleaved": model.rope_interleaved,
        "--rotary-seq-len-interpolation-factor": model.rope_linear_factor > 1 and int(model.rope_linear_factor),
        "--use-rope-scaling": bool(llama),
        "--rope-scaling-factor": llama and llama.factor,
        "--no-rope-freq": _pattern(model, model.unrotated_layers, 1),
    }


def _latent_attention(model: Architecture) -> Flags:
    flags: Flags = {
        "--multi-latent-attention": True,
        "--kv-channels": model.value_dim,
        "--q-lora-rank": model.query_rank or None,
        "--kv-lora-rank": model.key_value_rank,
        "--qk-head-dim": model.head_dim - model.rope_dim,
        "--qk-pos-emb-head-dim": model.rope_dim,
        "--v-head-dim": model.value_dim,
        "--qk-layernorm": True,  # of the two latents
        "--rope-type": "rope",
    }
    yarn = model.rope_yarn
    if not yarn or isclose(yarn.factor, 1):
        return flags
    # The architecture holds the magnitudes, 1 + 0.1 w ln(factor), and the flags take their weights w.
    of_all = sqrt((model.score_scale or model.head_dim**-0.5) * sqrt(model.head_dim))
    own, all_dims = (
        round((size - 1) / (0.1 * log(yarn.factor)), 6) for size in (model.rope_amplitude * of_all, of_all)
    )
    stretch: Flags = {"--rotary-scaling-factor": yarn.factor, "--mscale": own, "--mscale-all-dim": abs(all_dims)}
    return flags | {"--rope-type": "yarn"} | stretch


def _experts(model: Architecture) -> Flags:
    has_groups, is_softmax = model.expert_groups > 1, model.router_scores == "softmax"
    return {
        "--num-experts": model.experts,
        "--moe-router-topk": model.experts_per_token,
        "--moe-ffn-hidden-size": model.expert_intermediate,
        "--moe-shared-expert-intermediate-size": model.shared_intermediate or None,
        "--moe-layer-freq": _pattern(model, model.dense_layers, 0),
        "--moe-router-score-function": model.router_scores,
        "--moe-router-pre-softmax": is_softmax and (not model.router_normalises or model.experts_per_token == 1),
        "--moe-router-enable-expert-bias": model.router_correction,
        "--moe-router-topk-scaling-factor": model.router_scale != 1 and model.router_scale,
        "--moe-router-num-groups": has_groups and model.expert_groups,
        "--moe-router-group-topk": has_groups and model.groups_per_token,
        "--moe-apply-probs-on-input": model.router_scales_input,
        "--moe-router-dtype": "fp32",
        # The estimate counts on balanced experts, which a router from scratch needs a loss or its correction to learn.
        "--moe-router-load-balancing-type": "seq_aux_loss" if model.router_correction else "aux_loss",
        "--moe-aux-loss-coeff": model.router_loss_weight or (1e-4 if model.router_correction else 1e-3),
    }


def _pattern(model: Architecture, listed: Sequence[int], mark: int) -> str | None:
    """A number for each layer, `mark` for the listed ones, as in ([0]*3+[1]*58). None if none is listed."""
    runs = groupby(mark if layer in listed else 1 - mark for layer in range(model.layers))
    return "(" + "+".join(f"[{number}]*{len(list(run))}" for number, run in runs) + ")" if listed else None


def _parallelism(job: Job) -> Flags:
    plan, has_experts = job.plan, job.model.experts > 0
    # The flash-attn package takes neither sinks nor values narrower than the keys. cuDNN's fused kernel does.
    kernel = "fused" if job.model.sinks or job.model.key_value_rank else "flash"
    return {
        "--global-batch-size": plan.batch_size,
        "--micro-batch-size": job.micro_batch_size,
        "--tensor-model-parallel-size": job.tp,
        "--sequence-parallel": plan.sequence_parallel and job.tp > 1,
        "--tp-comm-overlap": plan.tp_overlap and job.tp > 1,
        "--pipeline-model-parallel-size": job.pp,
        **_cuts(job),
        "--context-parallel-size": job.cp,
        "--cp-comm-type": job.cp > 1 and ("a2a" if plan.cp_mode == "all_to_all" else "p2p"),
        "--expert-model-parallel-size": has_experts and job.ep,
        "--expert-tensor-parallel-size": has_experts and job.etp,
        "--moe-token-dispatcher-type": has_experts and ("flex" if _needs_deepep(job) else "alltoall"),
        "--cross-entropy-loss-fusion": job.runtime.fused_loss,
        "--cross-entropy-fusion-impl": job.runtime.fused_loss and "te",
        "--moe-grouped-gemm": has_experts and "--bf16" in _PRECISIONS[plan.precision],
        **_PRECISIONS[plan.precision],
        "--attention-backend": kernel if plan.attention == "flash" else "unfused",
    }


def _needs_deepep(job: Job) -> bool:
    """Beyond NVLink, the estimate counts on sending a token once to each node, and not once for each of its experts."""
    island = job.plan.cluster.group_of(job.plan.stages[0].devices[0]).island
    return job.runtime.dispatches_once and job.ep > 1 and job.ep * job.etp > island


def _cuts(job: Job) -> Flags:
    """By the simplest flags that can say them."""
    blocks = job.blocks
    if len(set(blocks)) == 1:
        return {"--num-virtual-stages-per-pipeline-rank": job.interleave > 1 and job.interleave}
    if job.interleave == 1 and len(set(blocks[1:-1])) <= 1 and min(blocks) > 0:
        return {"--decoder-first-pipeline-num-layers": blocks[0], "--decoder-last-pipeline-num-layers": blocks[-1]}
    stages = "|".join(f"t*{count}" if count > 1 else "t" * count for count in blocks)
    return {"--pipeline-model-parallel-layout": f"E{stages}{'m' * job.model.mtp_layers}L"}


def _savers(job: Job) -> Flags:
    plan = job.plan
    flags: Flags = {
        "--use-distributed-optimizer": plan.zero > 0 or plan.offload != "none",
        "--overlap-grad-reduce": True,
        "--overlap-param-gather": plan.zero > 0,
        "--grad-reduce-in-bf16": plan.estimate.narrow_gradients and runtime_of(plan.cluster).allows_narrow_gradients,
    }
    if (copies := job.dp * job.cp // job.shard_group) > 1:
        flags["--num-distributed-optimizer-instances"] = copies
    if plan.zero in _SHARDED:
        flags |= {"--use-megatron-fsdp": True, "--ckpt-format": "fsdp_dtensor"}
        flags |= {"--data-parallel-sharding-strategy": _SHARDED[plan.zero], "--no-gradient-accumulation-fusion": True}
    if plan.recompute == "selective":
        flags |= {"--recompute-granularity": "selective", "--recompute-modules": _modules(job)}
    elif plan.recompute == "full":
        method, count = (
            ("block", min(plan.recompute_blocks, max(job.blocks))) if plan.recompute_blocks else ("uniform", 1)
        )
        flags |= {"--recompute-granularity": "full", "--recompute-method": method, "--recompute-num-layers": count}
    if plan.offload == "optimizer":
        flags |= {"--optimizer-cpu-offload": True, "--use-precision-aware-optimizer": True}
    return flags


def _modules(job: Job) -> tuple[str, ...]:
    """Those that the runtime's selective recomputation runs again, of the ones that the model has."""
    modules = _MODULES[job.runtime.selective]
    return tuple(name for name in modules if job.model.experts or not name.startswith("moe"))


def _training(job: Job, places: Places) -> Flags:
    flags: Flags = {
        "--train-iters": job.steps,
        "--lr": 3e-4,
        "--min-lr": 3e-5,
        "--lr-decay-style": "cosine",
        "--lr-warmup-iters": min(2000, job.steps // 10),
        "--adam-beta2": 0.95,
        "--weight-decay": 0.1,
        "--tokenizer-type": "HuggingFaceTokenizer" if places.tokenizer else "NullTokenizer",
        "--tokenizer-model": places.tokenizer,
        "--vocab-size": job.model.classes,
        "--mock-data": not places.data,
        "--data-path": places.data,
        "--split": "100,0,0" if places.data else None,
        "--no-create-attention-mask-in-dataloader": job.plan.attention == "flash",
        "--eval-iters": 0,
        "--eval-interval": job.steps,
        "--log-interval": LOG_STEPS,
        "--log-throughput": True,
    }
    if folder := places.checkpoint_dir:
        flags |= {"--save": folder, "--load": folder, "--save-interval": checkpoint_steps(job.plan)}
    return flags
