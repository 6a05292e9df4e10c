"""The request records, and the names by which the interfaces fill them."""

import inspect
import json
from dataclasses import fields, replace

import pytest

import whale
from tests.api import samples
from whale.api.schemas import planning as planning_schemas
from whale.api.schemas.jobs import JobRequest
from whale.api.schemas.planning import EstimateRequest
from whale.cli import inference, planning, training
from whale.costmodel.runtimes import RUNTIMES
from whale.service.requests import ModelRequest, PlanRequest
from whale.service.training.request import InferenceRequest, RunRequest


def names_of(record):
    return {field.name for field in fields(record)}


def parameters_of(function):
    return set(inspect.signature(function).parameters)


AMOUNT = {"steps", "tokens", "mtbf", "checkpoint_time", "restart_time"}
SEARCH = names_of(PlanRequest) - {"measure", "plan", "aim"} | {"minimize", "budget", "deadline", "frontier"} | AMOUNT


@pytest.mark.parametrize(
    ("name", "body", "expected"),
    [
        ("plan", planning_schemas.PlanRequest, SEARCH),
        (
            "estimate",
            EstimateRequest,
            names_of(PlanRequest) - {"measure", "aim", "time_limit", "memory_margin"} | AMOUNT,
        ),
    ],
)
def test_python_the_command_line_and_rest_have_every_option_of_the_record(name, body, expected):
    assert parameters_of(getattr(whale, name)) == expected
    assert parameters_of(getattr(planning, name)) == expected | {"output", "as_json"}
    assert set(body.model_fields) == expected - {"data"}


def test_the_other_interfaces_agree_with_each_other_and_name_only_fields():
    run, verify = parameters_of(whale.run), parameters_of(whale.verify)
    assert parameters_of(whale.profile) == names_of(ModelRequest)
    assert parameters_of(planning.profile) == names_of(ModelRequest) | {"output", "as_json"}
    assert parameters_of(whale.parallelize) <= names_of(PlanRequest) and verify <= run <= names_of(RunRequest)
    assert (parameters_of(training.run), parameters_of(training.verify)) == (run | {"as_json"}, verify | {"as_json"})
    job = run - {"save", "checkpoint_dir", "log_dir", "ray", "trace"}
    assert set(JobRequest.model_fields) == job | {"name", "weights_only", "adapters_only"}
    assert parameters_of(whale.predict) == parameters_of(whale.evaluate) | {"output"} <= names_of(InferenceRequest)
    for name in ("evaluate", "predict"):
        assert parameters_of(getattr(inference, name)) == parameters_of(getattr(whale, name)) | {"as_json"}


@pytest.fixture
def plan():
    made_with = {"runtime": "fsdp", "precision": "mixed_float16", "attention": "flash", "local_batch_norm": True}
    return replace(samples.plan(), batch_size=24, seq_len=8, **made_with)


def test_a_plan_fills_in_what_was_left_open(plan):
    request = PlanRequest(model="gpt2", plan=plan.to_dict()).resolved()
    assert (request.batch_size, request.seq_len, request.precision) == (24, 8, "mixed_float16")
    assert request.attention == "flash" and request.local_batch_norm and request.choice == plan
    assert request.devices == replace(plan.cluster, runtime=RUNTIMES["fsdp"])
    assert request.resolved() == request


def test_what_was_given_outranks_the_plan(plan):
    given = {"batch_size": 4, "seq_len": 2, "precision": "float32", "attention": "standard"}
    request = PlanRequest(model="gpt2", plan=plan, cluster="2xL4", runtime="xla", **given).resolved()
    assert vars(request).items() >= given.items()
    assert (request.devices.name, request.devices.runtime) == ("2xL4", RUNTIMES["xla"])


def test_code_and_data_keep_their_own_precision_and_shape(plan):
    request = RunRequest(model="a.py:model", data="a.py:data", plan=plan).resolved()
    assert (request.precision, request.batch_size, request.seq_len) == (None, None, None)


@pytest.mark.parametrize("given", [{"strategy": "dp=2,zero=1", "cluster": "2xT4", "runtime": "megatron"}, {}])
def test_a_resolved_request_survives_json(plan, given):
    request = RunRequest(model="gpt2", seed=0, **given or {"plan": plan}).resolved()
    assert RunRequest.from_dict(json.loads(json.dumps(request.to_dict()))) == request


def test_a_search_refuses_an_empty_cluster():
    with pytest.raises(whale.InputError, match="is not a cluster"):
        whale.plan("gpt2", "", batch_size=8)
