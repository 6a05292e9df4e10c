"""A script that was written for one process a host neither loses data nor spoils files."""

import pytest

from tests.hosts.jobs import Job


@pytest.mark.slow
def test_shards_by_host_are_refused_and_one_host_writes_each_file(tmp_path):
    line = ["tests/hosts/own_data.py", tmp_path]
    with Job(tmp_path, line, line) as job:
        job.succeeds()


FAILS_WHILE_READING = """
import keras, whale
from tests.hosts.own_data import X, Y, build

def endless():
    while True:
        yield X, Y

stop = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / 0)
whale.parallelize(build, strategy="dp=2").fit(endless(), callbacks=[stop], verbose=0)
"""


@pytest.mark.slow
def test_an_error_ends_each_host_while_its_generator_is_read_ahead(tmp_path):
    line = ["-c", FAILS_WHILE_READING]
    with Job(tmp_path, line, line) as job:
        assert job.wait(120) == [1, 1] and "ZeroDivisionError" in job.errors()
