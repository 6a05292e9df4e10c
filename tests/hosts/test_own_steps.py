"""Models with their own steps, and lengths that vary, on two hosts."""

import pytest

from tests.hosts.jobs import Job

NAMES = ("gan", "wgan", "vae", "distiller", "simclr", "diffusion", "lengths")


@pytest.mark.slow
def test_own_steps_and_varying_lengths_have_parity_across_two_hosts(tmp_path):
    command = ["-m", "tests.hosts.own_steps", *NAMES]
    with Job(tmp_path, command, command) as job:
        assert job.wait(1500) == [0, 0], job.errors(0)[-3000:] + job.errors(1)[-3000:]
        assert sorted((job.output(0) + job.output(1)).split()) == sorted(NAMES)
