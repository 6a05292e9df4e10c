"""Each published training run as the arguments of `whale.estimate`. Nothing here is fitted."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from unittest import mock

import whale
from benchmarks.accuracy.tables import Row, entry_of, read_rows
from whale.costmodel import simulate
from whale.ir.cluster import Cluster

PRECISIONS = {"fp16": "mixed_float16", "half": "mixed_float16", "bf16": "mixed_bfloat16"}
NETWORKS = {"alexnet": "alexnet", "vgg16": "vgg16", "resnet50-v1.5": "resnet50"}
# A node's network, where a run names it and it is not the catalogue's. Omni-Path and the DGX-2H's are assumed.
NODE_NETWORKS = {"800Gbps_per_node": "800 Gbit/s", "omni-path": "100 Gbit/s", "dgx-2h": "8x100 Gbit/s"}


@dataclass(frozen=True, eq=False)
class Run:
    row: Row

    @property
    def source(self) -> str:
        return self.row["source"]

    @property
    def model(self) -> str:
        """Runs that share a depth and a width count as one model, whatever their source, heads or length."""
        row = self.row
        return f"{row['layers']} x {row['hidden']}" if row["layers"] else row["model"]

    @property
    def kind(self) -> object:
        """Runs of one kind can stand for each other in a fit."""
        return self.source, self.model, self.row["gpu"], self.fitted, self.step_time_s is None

    @property
    def has_experts(self) -> bool:
        return False

    @property
    def step_time_s(self) -> float | None:
        return float(self.row["step_time_s"]) if self.row["step_time_s"] else None

    @property
    def peak_bytes(self) -> float | None:
        return float(self.row["peak_mem_gib"]) * 2**30 if self.row["peak_mem_gib"] else None

    @property
    def fitted(self) -> bool:
        return self.row["status"] == "ok"

    @property
    def runtime(self) -> str:
        framework = self.row["framework"]
        if framework.startswith("tf"):
            return "xla" if self.row["xla"] == "1" else "tensorflow"
        return "fsdp" if "fsdp" in framework else framework if framework == "megatron-core" else "megatron"

    @property
    def batch_size(self) -> int:
        return int(self.row["global_batch_samples"])

    @property
    def profile_key(self) -> str:
        return json.dumps([self._config(), self.row["seq_len"], PRECISIONS.get(self.row["precision"], "float32")])

    def _config(self) -> str | dict:
        row = self.row
        if row["family"] in ("cnn", "bert"):
            return NETWORKS.get(row["model"], "bert-large")
        layers, hidden, heads, ffn, length, vocabulary = (
            int(row[key]) for key in ("layers", "hidden", "heads", "ffn", "seq_len", "vocab")
        )
        shared = {"vocab_size": vocabulary, "tie_word_embeddings": row["tied_embeddings"] == "1"}
        if row["family"] == "llama":
            sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn}
            heads_of = {"num_attention_heads": heads, "num_key_value_heads": int(row["kv_heads"])}
            return {"model_type": "llama", **sizes, **heads_of, **shared}
        sizes = {"n_layer": layers, "n_embd": hidden, "n_head": heads, "n_inner": ffn, "n_positions": length}
        dropout = 0.0 if row["model"].startswith(("mpt", "OPT")) else 0.1  # of attention, by each model's default
        return {
            "model_type": "gpt2",
            **sizes,
            **shared,
            **dict.fromkeys(("resid_pdrop", "attn_pdrop", "embd_pdrop"), dropout),
        }

    def arguments(self) -> dict:
        row = self.row
        devices = min(int(row["num_gpus"]), int(row["gpus_per_node"]))
        node = {
            "device": entry_of(row["gpu"]).device.name,
            "devices": devices,
            "count": int(row["num_gpus"]) // devices,
        }
        node["network"] = NODE_NETWORKS.get(row["inter_node"] or row["variant"])
        # Megatron-Core's runs leave some settings unstated, and get those of its examples.
        modern = row["framework"] == "megatron-core"
        strategy = {
            **{key: int(row[key] or 1) for key in ("dp", "tp", "pp", "interleave")},
            "micro_batch_size": int(row["micro_batch_samples"] or 1),
            "recompute": row["recompute"] or "none",
            "zero": int(row["zero_stage"] or 0),
            "sequence_parallel": (row["sequence_parallel"] == "1" or modern) and row["tp"] != "1",
        }
        if modern:
            strategy |= {"zero": int(row["zero_stage"] or 1), "tp_overlap": row["tp"] != "1"}
        if strategy["pp"] > 1:
            strategy["layers"] = row["layers_per_stage"].replace(";", ":") or _even(
                int(row["layers"]), strategy["pp"] * strategy["interleave"]
            )
        return {
            "cluster": {"nodes": [node]},
            "batch_size": self.batch_size,
            "strategy": strategy,
            "runtime": self.runtime,
            "attention": "flash" if row["flash_attention"] == "1" or modern else "standard",
            "local_batch_norm": row["family"] == "cnn",
        }


def _even(layers: int, stages: int) -> str:
    """These stacks give every stage as many blocks. Spare ones avoid the ends, which also hold the embeddings."""
    each, spare = divmod(layers, stages)
    return ":".join(str(each + (1 <= stage <= spare)) for stage in range(stages))


def read_runs(folder: Path) -> list[Run]:
    """All but those in fp8 and those with a parameter server, in an order that keeps each profile's together."""
    rows = read_rows(folder, "training_runs")
    runs = [Run(row) for row in rows if row["precision"] != "fp8" and "parameter_server" not in row["variant"]]
    return sorted(runs, key=lambda run: (run.profile_key, run.batch_size))


@lru_cache(maxsize=1)
def profile_for(key: str) -> whale.Profile:
    model, length, precision = json.loads(key)
    if model not in NETWORKS.values():
        return whale.profile(model, seq_len=int(length), precision=precision)
    import keras

    from benchmarks.accuracy import networks

    keras.config.set_dtype_policy(precision)
    try:
        return whale.profile(getattr(networks, model))
    finally:
        keras.config.set_dtype_policy("float32")


@contextmanager
def own_database() -> Iterator[None]:
    """Keep the user's measurements out of the estimates. Skip what takes most of the time and changes no estimate."""
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, WHALE_HOME=home, WHALE_DATABASE_URL=""),
        mock.patch.multiple("whale.store.queries", save_plan=lambda _: None, save_profile=lambda *_: None),
        mock.patch("whale.planner.problem.Problem.baselines", {}),
    ):
        yield


@dataclass(frozen=True, eq=False)
class Lowered:
    """A run that `simulate.price` can price again with other constants."""

    run: Run
    step: simulate.Step
    cluster: Cluster


def counted(chosen: Sequence[Run], doing: str) -> Iterator[Run]:
    for number, run in enumerate(chosen, 1):
        if sys.stderr.isatty():
            print(f"\r{doing} run {number} of {len(chosen)}", end="\n" * (number == len(chosen)), file=sys.stderr)
        yield run


def estimate(run: Run, profile: whale.Profile) -> tuple[whale.Plan, Lowered]:
    """Call it inside `own_database`."""
    with mock.patch.object(simulate, "price", wraps=simulate.price) as price:
        plan = whale.estimate(profile, **run.arguments())
    return plan, Lowered(run, *price.call_args.args)
