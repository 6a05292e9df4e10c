"""Get a model's profile: from the store if the model has not changed, and never a stale one."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whale.errors import InputError
from whale.inputs.configs import as_data, read_architecture
from whale.inputs.local_cluster import local_cluster
from whale.inputs.models import Buildable, Config, StoredProfile
from whale.inputs.precision import PRODUCT_FORMATS, read_precision
from whale.ir import records
from whale.ir.attention import find_attention
from whale.ir.profile import Profile
from whale.service.machine.op_timing import measure_ops
from whale.service.progress import report
from whale.service.requests import ModelRequest
from whale.service.sources import has_modern_runtime, source_of
from whale.store import queries

if TYPE_CHECKING:
    from whale.profiler.batches import Batches
    from whale.profiler.trace import Mode


@dataclass(frozen=True)
class Profiled:
    profile: Profile
    batch_size: int | None  # the request's, or that of its data
    reused: bool  # whether the profile was there already
    measured: str | None = None  # what was timed, in words


def profile_of(request: ModelRequest) -> Profiled:
    source = source_of(request, local_cluster() if request.measure else None)
    product_format = read_precision(request.precision) if request.precision else None
    if product_format not in PRODUCT_FORMATS:
        product_format = None
    elif isinstance(source, Config):
        source = replace(source, precision="mixed_bfloat16")
    profiled = _as_stored(request, source)
    profile = _with_attention(profiled.profile, request)
    return replace(profiled, profile=_with_products(profile, product_format) if product_format else profile)


def _with_attention(profile: Profile, request: ModelRequest) -> Profile:
    attention = request.attention or ("flash" if has_modern_runtime(request) else None)
    if attention in (None, profile.attention):
        return profile
    if next(find_attention(profile.graph, range(len(profile.graph.ops))), None):
        return profile.with_kernels(flash_attention=attention == "flash")
    if request.attention:
        raise InputError(f"{profile.name} has no attention for a flash kernel to replace. Leave --attention out.")
    return profile


def _with_products(profile: Profile, product_format: str) -> Profile:
    if profile.graph.half_dtype != "bfloat16":
        raise InputError(
            f"--precision {product_format} is for the products of a model in mixed_bfloat16, and {profile.name} is in "
            f"{profile.precision}. Build or profile it in mixed_bfloat16."
        )
    return profile.with_kernels(product_format=product_format)


def _as_stored(request: ModelRequest, source: Buildable | Profile | StoredProfile) -> Profiled:
    """The profile with the kernels that the model itself has."""
    if request.measure and isinstance(source, Profile | StoredProfile):
        raise InputError("A profile holds no kernels to time. Give --measure the model itself.")
    batches = None if request.data is None else _open_data(request)
    batch_size = batches.batch_size if batches else request.batch_size
    # A count may be one of NumPy's integers, which JSON cannot hold.
    request = replace(
        request, batch_size=batch_size and int(batch_size), seq_len=request.seq_len and int(request.seq_len)
    )
    if isinstance(source, StoredProfile):
        stored = queries.load_profile(source.id)
        if stored is None:
            raise InputError(f"No stored profile has the id {source.id}. Check WHALE_HOME, or profile the model.")
        source = stored
    if isinstance(source, Profile):
        length = request.seq_len or (batches and batches.seq_len)
        if length and length != source.seq_len and (request.seq_len or source.seq_len):
            raise InputError(f"The profile is for a length of {source.seq_len}, not {length}. Profile the model again.")
        if request.lora not in (None, source.lora):
            raise InputError(f"The profile was not made with --lora {request.lora}. Profile the model again with it.")
        return Profiled(source, request.batch_size, reused=True)
    if isinstance(source, Config):
        source = replace(source, needs_values=False)
    spec = None
    if batches:
        from whale.profiler.lengths import longest_spec

        spec = longest_spec(batches)
    profiled = capture(request, source, spec)
    return replace(profiled, measured=measure_ops(request, source, spec)) if request.measure else profiled


def _open_data(request: ModelRequest) -> Batches:
    report("Reading the first batch")
    from whale.profiler.batches import Batches

    batches = Batches(request.data, request.batch_size)
    if request.seq_len not in (None, batches.seq_len):
        raise InputError(f"The data's inputs do not have a length of {request.seq_len}. Leave --seq-len out.")
    return batches


def capture(request: ModelRequest, source: Buildable, spec: Any, built: Any = None, mode: Mode = "train") -> Profiled:
    """Trace the request's model, unless its profile is stored. This is where a request's options reach the profiler.

    `spec` has the shapes of a batch, if there is data, and `built` is the Keras model, if the caller has it already.
    A config is known by its content. Code can depend on anything, so it is known only by the graph that it traces to.
    """
    if not isinstance(source, Config) or spec is not None or mode != "train":
        return _trace_whole(request, source, spec, built, mode)
    architecture = read_architecture(source.source, request.seq_len)
    key = _key(records.to_json(architecture), source.precision, source.lora)
    if stored := queries.load_profile(key):
        return Profiled(stored, request.batch_size, reused=True)
    report(f"Tracing {architecture.name}")
    from whale.profiler.zoo_graphs import deep_graph

    graph = deep_graph(architecture, source.precision, source.lora)  # a few blocks are traced, and repeated
    if graph is None:
        return _trace_whole(replace(request, seq_len=architecture.seq_len), source, spec, built, mode, key)
    profile = _saved(Profile(key, architecture.name, graph, seq_len=architecture.seq_len), source)
    return Profiled(profile, request.batch_size, reused=False)


def _trace_whole(
    request: ModelRequest, source: Buildable, spec: Any, built: Any, mode: Mode, key: str | None = None
) -> Profiled:
    report("Building the model")
    from whale.profiler.batches import length_of, spec_from_model, tensors_of
    from whale.profiler.models import describe, load_model
    from whale.profiler.preprocessing import preprocessed_spec
    from whale.profiler.profiling import Profiler

    model = load_model(source, spec, request.seq_len, trains=mode != "predict") if built is None else built
    if spec is None:
        spec = spec_from_model(model, request.seq_len)
    elif built is None:  # a caller with a built model has preprocessed its data
        spec = preprocessed_spec(model, spec)
    batch_size = request.batch_size or tensors_of(spec)[0].shape[0]
    name, profiler = describe(source), Profiler(model, spec, batch_size, mode)
    report(f"Tracing {name}")
    graph = profiler.probe()
    jit_compile = None if isinstance(source, Config) else profiler.jit_compile
    if graph and not key:
        key = _key(name, records.to_json(graph), _architecture(source), jit_compile)
        if stored := queries.load_profile(key):
            return Profiled(stored, batch_size, reused=True)
    if not isinstance(source, Config):  # a config's graph is known to scale with the batch
        report(f"Checking how {name} scales with the batch")
        graph = profiler.confirm(graph)
    if graph and key:
        profile = Profile(key, name, graph, seq_len=length_of(spec), jit_compile=jit_compile)
    else:
        graph = profiler.fixed()
        key = _key(name, records.to_json(graph), _architecture(source), jit_compile, "fixed")
        profile = Profile(key, name, graph, fixed_batch=True, seq_len=length_of(spec), jit_compile=jit_compile)
    return Profiled(_saved(profile, source), batch_size, reused=False)


def _saved(profile: Profile, source: Buildable) -> Profile:
    """A config's profile remembers its config, so that it can be traced again with other options."""
    if isinstance(source, Config):
        profile = replace(profile, lora=source.lora, architecture=_architecture(source))
    queries.save_profile(profile, as_data(source.source) if isinstance(source, Config) else None)
    return profile


def _architecture(source: Buildable) -> dict[str, Any] | None:
    """Two configs can trace to one graph, and still differ in a constant."""
    return records.to_json(read_architecture(source.source), compact=True) if isinstance(source, Config) else None


def _key(*content: object) -> str:
    return records.digest([content, _tracer_version()])


@cache
def _tracer_version() -> str:
    """Whatever can change a profile besides the model: the libraries, and our own rules and tracing."""
    package = Path(__file__).parents[1]
    sources = sorted(path for part in ("ir", "profiler") for path in (package / part).rglob("*.py"))
    versions = [metadata.version(name) for name in ("tensorflow", "keras", "keras-hub")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources) + repr(versions).encode()).hexdigest()
