"""Parity under cp, ep and zero_bubble across two processes. Each host runs this file as a script."""

import pytest

import whale
from tests.hosts.jobs import Job

STRATEGIES = [
    "cp=3,tp=2,ep=6,attention_blocks=true",
    "dp=2,cp=3,cp_mode=all_to_all,ep=2",
    "dp=3,pp=2,ep=3,micro_batch_size=1,schedule=eager_zero_bubble",
]


@pytest.mark.slow
def test_parity_across_hosts(tmp_path):
    with Job(tmp_path, *[["tests/hosts/test_context_and_experts.py"]] * 2) as job:
        assert job.succeeds().split() == STRATEGIES


if __name__ == "__main__":
    whale.use_cpu_devices(3)
    from tests import long_models
    from tests.parity import assert_parity

    for strategy in STRATEGIES:
        run = assert_parity(long_models.mixture, long_models.padded_data, strategy, "local:3")
        assert len({device.name.partition("/device")[0] for device in run.devices}) == 2
        print(strategy)
