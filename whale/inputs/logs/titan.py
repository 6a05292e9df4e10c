"""Read what torchtitan prints. Its usual lines say nearly all, and `--job.print_config` the rest."""

from __future__ import annotations

import json
import re
from typing import Any

from whale.errors import InputError
from whale.inputs import titan_models
from whale.inputs.logs.run import MOST_LAYERS, NUMBER, LoggedRun, steady_step_s, whole

SIGNS = re.compile(r"\[titan\]|Trainer is initialized with|device mesh with|step: *\d+ +loss:")

_MODEL = re.compile(r"Building (\w{1,40}) ([\w.-]{1,60}?) ?with (?:\{|\w*Args\()")
_SIZE = re.compile(r"Model (\w{1,40}) ([\w.-]{1,60}) size")
_SCALAR = re.compile(
    r"""(?<!\w)(\w{1,40})(?:=|": )(-?\d{1,12}(?:\.\d{1,20})?(?![\w.])|[A-Za-z]{4,5}\b|["']\w{1,20}["'])"""
)
_STEP = re.compile(
    rf"(?<!validate )step: *(\d{{1,12}}) +loss:.{{0,100}}?"
    rf"(?:memory: *{NUMBER} ?GiB.{{0,40}}?)?[tw]ps: *([\d,]{{1,20}}) "
)
_RANK = re.compile(r"\[(?:rank|default)(\d{1,9})\]")
_OLD_MESH = re.compile(r"device mesh with \[([\w', ]{0,200})\], \[([\d, ]{0,100})\]")
_DEGREES = {"pp": "pipeline_parallel", "dp_replicate": "data_parallel_replicate", "dp_shard": "data_parallel_shard"}
_DEGREES |= {
    "cp": "context_parallel",
    "tp": "tensor_parallel",
    "ep": "expert_parallel",
    "etp": "expert_tensor_parallel",
}
_SCHEDULES = {"1f1b": "1f1b", "gpipe": "gpipe", "interleaved1f1b": "1f1b", "interleavedzerobubble": "zero_bubble"}
_FROM_THE_START = "Give all that the job printed, from its start."


class _Log:
    def __init__(self, text: str) -> None:
        self.text = text

    def find(self, pattern: str, key: str = "") -> str:
        """The group of a usual line, or else the value of a key in the printed config. Empty if neither is there."""
        values = set(re.findall(pattern, self.text)) if pattern else set()
        if len(values) > 1:
            raise InputError(f"it holds several runs, which differ in {key}. Give each run a file of its own.")
        printed = None if values else re.search(rf"""["']{key}["']: ["']?([\w.-]{{1,60}})""", self.text)
        return values.pop() if values else printed[1] if printed and printed[1] not in ("null", "None") else ""

    def has(self, words: str, key: str = "") -> bool:
        return words in self.text or bool(key and self.find("", key).lower() == "true")


def read(text: str) -> LoggedRun:
    log = _Log(text)
    degrees, config = _degrees(log), _config(log)
    seq_len, local = (
        log.find(r"sequence length (\d+)", "seq_len"),
        log.find(r"local batch size (\d+)", "local_batch_size"),
    )
    if missing := [name for name, value in (("seq_len", seq_len), ("local_batch_size", local)) if not value]:
        raise InputError(f"it lacks {' and '.join(missing)}: the line 'Trainer is initialized with'. {_FROM_THE_START}")
    dp, local_size = degrees["dp_replicate"] * degrees["dp_shard"], whole("local batch size", local)
    stated = log.find(r"global batch size (\d+)", "global_batch_size")
    batch_size = dp * local_size if stated in ("", "-1") else whole("global batch size", stated)
    devices, length = dp * degrees["cp"] * degrees["tp"] * degrees["pp"], whole("sequence length", seq_len)
    seconds, reserved = {}, dict[int, float]()
    for found in _STEP.finditer(text):
        if tokens_per_s := int(found[3].replace(",", "") or 0):  # of one device
            seconds[int(found[1])] = batch_size * length / (tokens_per_s * devices)
        if found[2]:
            label = _RANK.search(text[max(0, found.start() - 200) : found.start()].rpartition("\n")[2])
            rank = int(label[1]) if label else 0
            reserved[rank] = max(reserved.get(rank, 0), float(found[2]) * 2**30)
    step_s = steady_step_s(seconds, "They follow from the lines with 'step:' and 'tps:'.")
    if not reserved:
        raise InputError("it lacks the memory, which the lines with 'step:' give as 'memory:'. Give it unedited.")
    precision = "float32" if log.find("", "mixed_precision_param") == "float32" else "mixed_bfloat16"
    if log.has("Float8Linear") or log.has("Float8 training active") or log.has("Float8 tensorwise"):
        precision = "fp8"
    return LoggedRun(
        stack="torchtitan",
        config=config,
        seq_len=length,
        batch_size=batch_size,
        precision="mxfp8" if log.has("MX training active") else precision,
        attention="flash",
        strategy=_strategy(log, degrees, whole("n_layers", config["num_hidden_layers"], most=MOST_LAYERS), local_size),
        devices=devices,
        step_s=step_s,
        # A launcher labels the ranks within each node, so under a pipeline nothing tells which stage printed.
        reserved_bytes=reserved if degrees["pp"] == 1 else {-1: max(reserved.values())},
        device=log.find(r"capacity: (.{1,80}?)(?: \(\d+\))? with", "device") or None,
    )


def _degrees(log: _Log) -> dict[str, int]:
    found = {
        name: log.find(rf"parallelism: .{{0,200}}?\b{name}=(\d+)", f"{key}_degree") for name, key in _DEGREES.items()
    }
    if old := _OLD_MESH.search(log.text):
        sizes = dict(zip(re.findall(r"\w+", old[1]), re.findall(r"\d+", old[2]), strict=False))
        if "dp_shard_in_ep" in sizes:
            inner = whole("dp_shard_in_ep", sizes["dp_shard_in_ep"])
            sizes["dp_shard"] = str(inner * whole("dp_shard_mod_ep", sizes.get("dp_shard_mod_ep", 1)))
            found["ep"] = found["ep"] or str(inner * whole("cp", sizes.get("cp", 1)))
        found |= {name: sizes.get(name, "1") for name in ("pp", "dp_replicate", "cp", "tp")}
        found["dp_shard"] = sizes.get("dp_shard") or sizes.get("dp", "1")
    if found["dp_shard"] in ("", "-1"):
        raise InputError(f"it lacks the parallel degrees: the line 'Building device mesh'. {_FROM_THE_START}")
    return {name: whole(name, value or 1, most=2**20) for name, value in found.items()}


def _config(log: _Log) -> dict[str, Any]:
    built, arguments = _MODEL.search(log.text), dict[str, Any]()
    named = built or _SIZE.search(log.text)
    name, flavor = named.groups() if named else (log.find(r'"name": "(llama\d|qwen3|deepseek_v3|gpt_oss)', "name"), "")
    flavor = flavor or log.find("", "flavor")
    if not name or not flavor:
        raise InputError(f"it lacks the model: the line 'Building llama3 8B with ...'. {_FROM_THE_START}")
    if name not in titan_models.FLAVORS:
        raise InputError(f"its model is {name}, and Whale reads only {', '.join(titan_models.FLAVORS)}.")
    for key, value in reversed(_SCALAR.findall(log.text[built.end() : built.end() + 10_000]) if built else []):
        word = value.lower().replace("none", "null").replace("'", '"')
        arguments[key] = (
            json.loads(word) if re.fullmatch(r'true|false|null|"\w+"|-?(0|[1-9]\d*)(\.\d+)?', word) else None
        )
    try:
        return titan_models.config_of(name, titan_models.FLAVORS[name].get(flavor, {}) | arguments)
    except (KeyError, TypeError, ArithmeticError) as error:
        what = f"the model's {error.args[0]}" if isinstance(error, KeyError) else "a number of the model"
        raise InputError(f"it lacks {what}, after 'Building {name} {flavor}'. {_FROM_THE_START}") from None


def _strategy(log: _Log, degrees: dict[str, int], layers: int, local_size: int) -> dict[str, object]:
    pp, cp, tp, shards = degrees["pp"], degrees["cp"], degrees["tp"], degrees["dp_shard"] * degrees["cp"]
    reshards = {"always": True, "never": False}.get(log.find("", "fsdp_reshard_after_forward"), pp == 1)
    strategy: dict[str, object] = {
        **{"dp": degrees["dp_replicate"] * degrees["dp_shard"], "tp": tp, "pp": pp, "cp": cp, "ep": degrees["ep"]},
        "etp": degrees["etp"] if degrees["ep"] > 1 else None,
        "micro_batch_size": local_size,
        "zero": 0 if shards == 1 else 3 if reshards else 2,
        "shard_group": shards if shards > 1 and degrees["dp_replicate"] > 1 else None,
        "sequence_parallel": tp > 1,
        "tp_overlap": tp > 1 and (log.has("Async TP") or log.has("Async Tensor", "enable_async_tensor_parallel")),
        "offload": "all" if log.has("Applied CPU Offloading", "enable_cpu_offload") else "none",
    }
    stages = 1
    if pp > 1:
        name = log.find(r"Using pipeline schedule (\w+)", "pipeline_parallel_schedule")
        count = log.find(r"with (\d+) microbatches", "microbatches")
        if not name or not count:
            raise InputError(f"it lacks the schedule: the line 'Using pipeline schedule'. {_FROM_THE_START}")
        if name.lower() not in _SCHEDULES:
            raise InputError(f"its schedule is {name}, which Whale cannot price. Run 1F1B or Interleaved1F1B.")
        stages = whole("stages", log.find(r"microbatches and (\d+) stages", "stages") or pp, most=MOST_LAYERS)
        keys = (f"pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last"))
        first, last = (whole(key, log.find("", key) or 1, least=0) for key in keys)
        each, spare = divmod(layers + first + last, stages)
        blocks = [each + (at < spare) - first * (at == 0) - last * (at == stages - 1) for at in range(stages)]
        strategy |= {"schedule": _SCHEDULES[name.lower()], "interleave": stages // pp, "layers": blocks}
        strategy["micro_batch_size"] = local_size // whole("microbatches", count)
    mode = log.find(r"Applied (\w+) activation checkpointing", "mode")
    if mode == "memory_budget":
        raise InputError("its compiler chose what to recompute, which Whale cannot price. Run with another mode.")
    if mode == "selective" and (every := log.find("", "selective_ac_option")).isdigit():  # every so many blocks
        count_of_blocks = max(1, layers // stages // whole("selective_ac_option", every))
        return strategy | {"recompute": "full", "recompute_blocks": count_of_blocks}
    return strategy | {"recompute": mode if mode in ("full", "selective") else "none"}
