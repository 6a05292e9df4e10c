"""Plan and run on a service. Files are read and code is profiled here, so that the service gets only data."""

from __future__ import annotations

import os
import platform
import re
import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from whale.costmodel import runtimes
from whale.errors import InputError
from whale.inputs.adapters import SUFFIX as ADAPTERS
from whale.inputs.clusters import load_cluster
from whale.inputs.configs import PRESETS, weights_of
from whale.inputs.hub import is_on_hub
from whale.inputs.models import Code, Config, StoredProfile, classify
from whale.inputs.precision import PRODUCT_FORMATS, read_precision
from whale.inputs.strategy import read_strategy
from whale.ir import records
from whale.ir.cluster import Cluster
from whale.ir.plan import Aim, Plan
from whale.planner.report.comparison import Comparison
from whale.remote import packing
from whale.remote.client import Client, Document
from whale.service import plans
from whale.service.machine.calibration import as_it_is_now, machine
from whale.service.profiles import profile_of
from whale.service.progress import report
from whale.service.requests import STORED_ID, ModelRequest, PlanRequest, PlanSpec, read_plan
from whale.service.sources import has_modern_runtime
from whale.service.training.preparation import trainable
from whale.service.training.request import RunRequest
from whale.store import listings, queries


def find_plan(request: PlanRequest) -> Plan:
    return _planned("/v1/plans", request)


def estimate_plan(request: PlanRequest) -> Plan:
    return _planned("/v1/estimates", request)


def compare_plans(given: Sequence[PlanSpec]) -> Comparison:
    return plans.compare_plans([fetched(plan) for plan in given])


def _planned(route: str, request: PlanRequest) -> Plan:
    """The model may be profiled here, so the request is resolved here too. The service resolves it again."""
    client = Client()
    resolved = replace(request, plan=request.plan and fetched(request.plan)).resolved()
    body = request.to_dict()
    if aim := body.pop("aim", None):  # the routes take its parts as separate fields
        body |= {name.removesuffix("_s"): value for name, value in aim.items() if value != getattr(Aim, name)}
    if request.plan is not None:
        body["plan"] = _plan_field(request.plan)
    if request.runtime is not None and (runtime := resolved.devices.runtime):
        body["runtime"] = runtime.name if runtime.name in runtimes.RUNTIMES else records.to_json(runtime)
    their_machine = client.get("/v1/clusters").get("machine")  # a wrong address or token shows before the slow part
    keeps_plans_cluster = request.plan is not None and not request.cluster
    body["cluster"] = None if keeps_plans_cluster else records.to_json(_described(resolved.devices, their_machine))
    if not _is_known_there(resolved):
        # The service applies the attention, so that the profile which it stores is the one that is stored here.
        profiled = profile_of(replace(resolved, attention="standard" if has_modern_runtime(resolved) else None))
        profile = profiled.profile
        body.pop("data", None)
        if "precision" in body and read_precision(body["precision"]) not in PRODUCT_FORMATS:
            del body["precision"]
        body |= {"model": profile.to_dict(), "batch_size": profiled.batch_size, "seq_len": profile.seq_len}
    report(f"Planning on {client.url}")
    return Plan.from_dict(client.compute(route, body), "The service's plan")


def _described(cluster: Cluster, their_machine: str | None) -> Cluster:
    """`local` is this machine, with what was measured here. Under that name, another would use its own rates."""
    if not cluster.is_local:
        return cluster
    name = cluster.name if their_machine == machine() else f"{platform.node()}'s {cluster.name}"
    return replace(as_it_is_now(cluster), name=name, op_times=())


def _is_known_there(request: ModelRequest) -> bool:
    """The service profiles a preset once for everyone, and may hold a profile that we lack."""
    if request.data is not None:
        return False
    source = classify(request.model, request.precision)
    return _is_preset(request.model) or (isinstance(source, StoredProfile) and not listings.profile(source.id))


def _is_preset(model: str) -> bool:
    return model.strip().lower() in PRESETS


def _is_only_there(plan: PlanSpec) -> bool:
    return isinstance(plan, str) and STORED_ID.fullmatch(plan) is not None and queries.plan_json(plan) is None


def fetched(plan: PlanSpec) -> PlanSpec:
    """Download a plan whose id is not known here."""
    return Plan.from_dict(Client().get(f"/v1/plans/{plan}"), "The service's plan") if _is_only_there(plan) else plan


def _plan_field(plan: PlanSpec) -> PlanSpec:
    """An id, or the plan's content without the timeline, which is most of its size and is simulated again."""
    return plan if _is_only_there(plan) else read_plan(plan).to_dict() | {"timeline": []}


def submit(client: Client, request: RunRequest, name: str | None, key: str | None) -> Document:
    """Upload the current folder, and queue a job. The request's `save` says only which kind of file the job keeps."""
    if isinstance(request.strategy, str):
        read_strategy(request.strategy)  # a mistake in it shows before the upload
    if key is not None and not re.fullmatch(r"[!-~]{1,200}", key):
        raise InputError("--key must be one word of up to 200 ASCII letters, digits and signs.")
    source = trainable(request)
    body = replace(request, save=None, log_dir=None, cluster=request.cluster or None).to_dict()
    body |= {"name": name, "weights_only": str(request.save).endswith(".h5")}
    if str(request.save).endswith(ADAPTERS):
        body["adapters_only"] = True
    if request.cluster and not request.is_local:  # `local` is the service's machine
        body["cluster"] = records.to_json(load_cluster(request.cluster))
    if request.plan is not None:
        body["plan"] = _plan_field(request.plan)

    report("Packing the working folder")
    contents = packing.survey(Path.cwd())
    if isinstance(source, Config):
        body["model"] = _uploaded_config(source, contents)
    else:
        body["model"] = _uploaded(request.model.strip(), contents, is_code=isinstance(source, Code))
    for field in ("data", "validation_data", "callbacks"):
        if field in body:
            body[field] = _uploaded(body[field].strip(), contents, is_code=True)
    for note in contents.notes:
        print(f"Note: {note}")
    with tempfile.TemporaryFile() as archive:
        packing.write(contents, archive)
        report(f"Uploading {len(contents.files):,} files to {client.url}")
        return client.submit(body, archive, key or secrets.token_hex(16))


def _uploaded_config(source: Config, contents: packing.Contents) -> str:
    """A preset and a model on the hub need no file. A folder keeps its name, by which the job finds its weights."""
    name = str(source.source)
    if not _is_preset(name) and not is_on_hub(name):
        name = _uploaded(name, contents, is_code=False)
        if isinstance(weights_of(source.source), Path):
            packing.require_weights(source, contents)
            name = f"./{PurePosixPath(name).parent}"
    return f"{name}:{_uploaded(str(source.adapters), contents, is_code=False)}" if source.adapters else name


def _uploaded(reference: str, contents: packing.Contents, *, is_code: bool) -> str:
    """Return a MODEL or DATA as the job will find it, and refuse one whose file would stay behind."""
    where, colon, function = reference.rpartition(":") if is_code and ":" in reference else (reference, "", "")
    if is_code and not where.endswith(".py"):
        return reference  # a module, which may be installed on the service
    path = Path(os.path.abspath(os.path.expanduser(where)))
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"There is no file {where}. Check the path, which starts from {contents.folder}.")
    path = path if path.is_relative_to(contents.folder) else path.resolve()
    if not path.is_relative_to(contents.folder):
        raise InputError(f"{where} is outside the folder that is uploaded. Submit from a folder that holds it.")
    name = path.relative_to(contents.folder).as_posix()
    contents.require(name)
    return f"{name}{colon}{function}"
