"""Schemathesis sends valid and invalid requests made from the OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.api import samples

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.parametrize(
    ("phases", "examples", "wait_s"),
    [
        ("fuzzing", 10, 0),
        pytest.param("examples,coverage,fuzzing", 50, 1, marks=pytest.mark.slow),
        pytest.param("stateful", 10, 0, marks=pytest.mark.slow),
    ],
)
def test_no_request_gets_a_server_error(server, tmp_path, phases, examples, wait_s):
    server.create("/v1/plans", **samples.request())
    server.finished(server.submit(samples.FILES, **samples.QUICK_JOB).json()["id"])
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"query.wait" = {wait_s}\n')
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", CHECKS]
    command += ["--header", f"Authorization: Bearer {server.token}", "--request-timeout", "240", "--seed", "1"]
    command += ["--phases", phases, "--max-examples", str(examples), "--suppress-health-check", "all"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert 'status="5' not in server.client.get("/metrics").text and "Traceback" not in server.log()
