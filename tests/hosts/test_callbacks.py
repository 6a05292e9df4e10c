"""Validation, callbacks and logs on two hosts."""

import json

import pytest

from tests import fit_script as script
from tests.hosts.jobs import Job


@pytest.mark.slow
def test_two_hosts_stop_together_resume_as_stock_keras_and_only_the_first_writes(tmp_path, monkeypatch):
    line = ["tests/hosts/with_callbacks.py", tmp_path]
    with Job(tmp_path, line, line) as job:
        found = json.loads(job.succeeds())
        assert json.loads(job.output(1)) == found and "Note" not in job.errors()
    written = [sorted(path.name for path in (tmp_path / f"host-{rank}").iterdir()) for rank in (0, 1)]
    assert written == [["best.weights.h5", "logs", "own.csv", "trained.weights.h5"], ["trained.weights.h5"]]

    monkeypatch.chdir(tmp_path)
    stock, trained = script.in_stock_keras(), script.model()
    trained.load_weights("host-1/trained.weights.h5")
    script.assert_as_in_keras(stock, trained, found["resumed"])
    assert found["stopped"] == 2  # by the second host alone
    assert found["rows"] == 4  # each host decodes only its half of a batch, and the accuracy is still the whole batch's
    for name, values in script.in_stock_keras(list, epochs=3).history.history.items():
        assert found["narrowed"][name] == pytest.approx(values, rel=1e-4)
    # The checkpoint has the last epoch's weights, and not the best ones.
    expected = script.in_stock_keras(
        lambda: [script.Shrink(), script.stock_callbacks()[1]], epochs=len(stock.history.epoch)
    )
    assert found["evaluated"] == pytest.approx(expected.evaluate(*script.validation(), return_dict=True), rel=1e-4)
