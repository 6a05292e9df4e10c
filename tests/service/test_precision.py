"""The precision and the attention that a config has when none is asked for."""

import pytest

import whale
from tests.tiny_configs import TINY
from whale.service.requests import ModelRequest, PlanRequest
from whale.service.sources import source_of, source_to_run

LLAMA = TINY["llama"] | {"num_hidden_layers": 1}
BFLOAT16, FLOAT16 = LLAMA | {"torch_dtype": "bfloat16"}, LLAMA | {"dtype": "float16"}
MIXED = {"nodes": [{"device": "A100-80GB", "devices": 1}, {"device": "V100-16GB", "devices": 1}]}


@pytest.mark.parametrize(
    ("model", "cluster", "given", "expected"),
    [
        (BFLOAT16, "8xH100", None, "mixed_bfloat16"),
        (BFLOAT16, "8xV100", None, "float32"),
        (BFLOAT16, MIXED, None, "float32"),
        (BFLOAT16, "local:2", None, "float32"),
        (BFLOAT16, "8xH100", "FP32", "float32"),
        (FLOAT16, "8xV100", None, "mixed_float16"),
        (FLOAT16, "local:2", None, "float32"),
        (LLAMA, "8xH100", None, "float32"),
        (LLAMA, "local:2", "bf16", "mixed_bfloat16"),
        (LLAMA, "8xT4", "fp16", "mixed_float16"),
        (LLAMA | {"quantization_config": {"quant_method": "mxfp4"}}, "8xH100", None, "mixed_bfloat16"),
        ("llama3-8b", "8xH100", None, "mixed_bfloat16"),
        ("gpt3-175b", "8xA100", None, "mixed_float16"),
        ("resnet50", "8xA100", None, "float32"),
    ],
)
def test_a_config_has_its_own_dtype_where_the_devices_do(model, cluster, given, expected):
    request = PlanRequest(model=model, cluster=cluster, precision=given).resolved()
    assert source_of(request).precision == source_to_run(request).precision == expected


def test_a_profile_for_no_devices_has_the_configs_dtype():
    assert source_of(ModelRequest(model=BFLOAT16)).precision == "mixed_bfloat16"


def test_an_unknown_precision_lists_the_known():
    with pytest.raises(whale.InputError, match=r"'int8' is unknown.*bf16.*nvfp4"):
        whale.profile(LLAMA, precision="int8")


@pytest.mark.parametrize("precision", ["fp8", "mxfp8", "nvfp4"])
def test_formats_of_products_are_not_run(precision):
    for start in (whale.run, whale.verify):
        with pytest.raises(whale.InputError, match=f"{precision} is for planning only"):
            start(LLAMA, list, "local:2", precision=precision)
    with pytest.raises(whale.InputError, match=f"{precision} is for planning only"):
        whale.parallelize(LLAMA, "local:2", precision=precision)


def test_a_modern_stack_defaults_to_bfloat16_and_flash_attention_and_a_plan_keeps_its_format():
    def estimate(**options):
        return whale.estimate(LLAMA, "2xH100", strategy="dp=2", batch_size=4, seq_len=8, **options)

    usual = estimate(runtime={"base": "torchtitan"})
    assert (usual.precision, usual.attention) == ("mixed_bfloat16", "flash")
    narrow = estimate(runtime="megatron-core", precision="fp8", attention="standard")
    assert (narrow.precision, narrow.attention) == ("fp8", "standard")
    again = whale.estimate(LLAMA, plan=narrow)
    assert (again.precision, again.attention, again.model.profile) == ("fp8", "standard", usual.model.profile)
