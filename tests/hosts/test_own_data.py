"""A script that was written for one process a host neither loses data nor spoils files."""

import pytest

from tests.hosts.jobs import Job


@pytest.mark.slow
def test_shards_by_host_are_refused_and_one_host_writes_each_file(tmp_path):
    line = ["tests/hosts/own_data.py", tmp_path]
    with Job(tmp_path, line, line) as job:
        job.succeeds()
