"""Each published run on today's stacks as the arguments of `whale.estimate`. Nothing here is fitted."""

import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks.accuracy.runs import Run
from benchmarks.accuracy.tables import read_rows

RUNTIMES = {"torchtitan": "torchtitan", "fms-fsdp": "torchtitan"}  # the other stacks are built on Megatron-Core
PRECISIONS = {"bf16": None, "fp8_rowwise": "fp8"}  # on top of the profile's mixed_bfloat16
# Its peak rate is unknown, and taken as the H100's.
DEVICES = {"H100-96GB-HBM2e-500W": {"device": "H100", "memory": "96 GiB", "memory_bandwidth": "2.4 TB/s"}}
# Megatron-Core's named modules, as the `selective` of a runtime file.
MODULES = {"norm+act": "activations", "layernorm+moe": "experts"}
MODEL_TYPES = {"moe": "mixtral", "mla_moe": "deepseek_v3"}


@dataclass(frozen=True, eq=False)
class ModernRun(Run):
    @property
    def model(self) -> str:
        """Runs with fewer blocks count as the whole model's."""
        return self.row["model"]

    @property
    def kind(self) -> object:
        """One layout, scaled over replicas. Runs with experts vary too much to stand for each other."""
        keys = ("source", "model", "layers", "gpu", "precision", "seq_len", "tp", "pp", "cp", "vp", "tp_overlap")
        return self if self.has_experts else tuple(self.row[key] for key in (*keys, "recompute"))

    @property
    def fitted(self) -> bool:
        return True

    @property
    def has_experts(self) -> bool:
        return bool(self.row["experts"])

    @property
    def runtime(self) -> str:
        return RUNTIMES.get(self.row["stack"], "megatron-core")

    @property
    def batch_size(self) -> int:
        return int(self.row["global_batch"])

    @property
    def profile_key(self) -> str:
        return json.dumps([self._config(), self.row["seq_len"], "mixed_bfloat16"])

    def _count(self, key: str, otherwise: int = 0) -> int:
        return int(self.row[key] or otherwise)

    def _config(self) -> dict:
        family, count = self.row["family"], self._count
        shared = {"vocab_size": count("vocab"), "tie_word_embeddings": family == "gpt"}
        if family == "gpt":
            sizes = {"n_layer": "layers", "n_embd": "hidden", "n_head": "heads", "n_inner": "ffn"}
            dropouts = dict.fromkeys(("resid_pdrop", "attn_pdrop", "embd_pdrop"), 0.0)
            sizes["n_positions"] = "seq_len"
            return {"model_type": "gpt2", **shared, **dropouts, **{key: count(name) for key, name in sizes.items()}}
        sizes = {
            "num_hidden_layers": "layers",
            "hidden_size": "hidden",
            "num_attention_heads": "heads",
            "num_key_value_heads": "kv_heads",
            "head_dim": "head_dim",
            "intermediate_size": "ffn" if self.row["ffn"] else "expert_ffn",
        }
        if self.has_experts:
            name = {"qwen3_moe": "num_experts", "mla_moe": "n_routed_experts"}.get(family, "num_local_experts")
            sizes |= {name: "experts", "num_experts_per_tok": "top_k"}
        if family in ("qwen3_moe", "mla_moe"):
            sizes["moe_intermediate_size"] = "expert_ffn"
        if family == "gpt_oss":
            sizes["sliding_window"] = "sliding_window"
        if family == "mla_moe":
            sizes |= dict.fromkeys(("qk_nope_head_dim", "v_head_dim"), sizes.pop("head_dim"))
            sizes |= {name: name for name in ("q_lora_rank", "kv_lora_rank")}
            sizes |= {"qk_rope_head_dim": "rope_head_dim", "first_k_dense_replace": "dense_layers"}
            shared |= {"n_shared_experts": count("shared_expert_ffn") // count("expert_ffn")}
            shared |= {"n_group": 1, "topk_group": 1, "mtp_num_layers": count("mtp_layers")}
        return {"model_type": MODEL_TYPES.get(family, family), **shared, **{k: count(v) for k, v in sizes.items()}}

    def arguments(self) -> dict:
        row, count = self.row, self._count
        devices = min(count("gpus"), count("gpus_per_node"))
        node = DEVICES.get(row["gpu"], {"device": row["gpu"]}) | {"devices": devices, "count": count("gpus") // devices}
        if row["network_gbit_per_node"]:
            node["network"] = f"{row['network_gbit_per_node']} Gbit/s"
        modules = MODULES.get(row["recompute"])
        return {
            "cluster": {"nodes": [node]},
            "batch_size": self.batch_size,
            "strategy": self._strategy(),
            "runtime": {"base": self.runtime, "selective": modules} if modules else self.runtime,
            "precision": PRECISIONS.get(row["precision"], row["precision"]),
        }

    def _strategy(self) -> dict:
        """What a row leaves unstated is its stack's usual setting."""
        row, count, is_titan = self.row, self._count, self.runtime == "torchtitan"
        strategy: dict = {key: count(key, 1) for key in ("dp", "tp", "pp", "cp", "ep")}
        has_tp, overlaps = strategy["tp"] > 1, not is_titan and not self.has_experts
        strategy |= {
            "micro_batch_size": count("micro_batch", self.batch_size // count("dp") // count("pp") if is_titan else 1),
            "interleave": count("vp", 2 if is_titan else count("layers") // count("pp")),
            "zero": count("zero", 3 if is_titan else 1),
            "sequence_parallel": has_tp and bool(count("sequence_parallel", 1)),
            "tp_overlap": has_tp and bool(count("tp_overlap", overlaps)),
            "recompute": {"": "none", "none": "none", "full": "full"}.get(row["recompute"], "selective"),
        }
        if is_titan and not row["recompute"]:
            strategy["recompute"] = "selective"
        if row["recompute"] == "some_layers":
            strategy |= {"recompute": "full", "recompute_blocks": count("layers") // 2}
        if row["etp"]:
            strategy["etp"] = count("etp")
        if 0 < count("fsdp_group") < strategy["dp"] * strategy["cp"]:
            strategy["shard_group"] = count("fsdp_group")
        return strategy


def read_runs(folder: Path) -> list[ModernRun]:
    """The newest of each setting, but for those on JAX, in an order that keeps each profile's together."""
    rows = (row for row in read_rows(folder, "modern_runs") if row["latest"] == "1")
    runs = [ModernRun(row) for row in rows if row["stack"].lower() not in ("maxtext", "paxml")]
    return sorted(runs, key=lambda run: (run.profile_key, run.batch_size))
