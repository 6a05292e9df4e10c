"""Processes that are killed, a database that goes away, and services that share one."""

import os
import signal
from collections import Counter

import pytest
import sqlalchemy as sa

from tests.api import samples
from tests.api.samples import FILES, JOB, QUICK_JOB
from tests.api.server import Server, archive_of, is_alive, problem, until
from tests.postgres import administer


@pytest.mark.slow
def test_kill_9_loses_nothing_that_was_acknowledged(tmp_path, database_url, script):
    script.gate.touch()
    env = script.env | {"WHALE_TOKEN": "chosen"}
    with Server(tmp_path, "--cpu-devices", "2", database_url=database_url, env=env) as server:
        surviving, dying, queued = (server.submit(FILES, **job).json()["id"] for job in (JOB, JOB, QUICK_JOB))
        plan = server.create("/v1/plans", **samples.request())
        script.processes_of(surviving)
        runner, supervisor = script.processes_of(dying)
        pending = server.client.post("/v1/plans?wait=0", json=samples.request(batch_size=64, cluster="8xT4"))
        assert pending.status_code == 202

        server.kill()
        os.kill(supervisor, signal.SIGKILL)
        until(lambda: not is_alive(runner), "the runner to follow its supervisor")
        server.start()

        assert server.get(f"/v1/plans/{plan['id']}") == plan
        lost = server.finished(dying)
        assert lost["status"] == "failed" and "were killed" in lost["error"]
        assert server.get(f"/v1/jobs/{surviving}")["status"] == "running"
        script.gate.unlink()
        assert server.finished(surviving)["status"] == "succeeded"
        assert [step["step"] for step in server.get(f"/v1/jobs/{surviving}/steps")["items"]] == [1, 2, 3, 4]
        assert "Unknown model" in server.finished(queued)["error"]
        assert sorted(load[0] for load in script.loads()) == sorted([surviving, dying])
        until(lambda: server.client.get(pending.headers["Location"]).status_code != 202, "the request to be adopted")
        assert server.get(pending.headers["Location"])["batch_size"] == 64


def test_a_job_whose_process_is_killed_names_the_signal(tmp_path, script):
    script.gate.touch()
    with Server(tmp_path, env=script.env) as server:
        job_id = server.submit(FILES, **JOB).json()["id"]
        server.runner_of(job_id).kill()
        job = server.finished(job_id)
        assert job["status"] == "failed" and "signal 9" in job["error"]


@pytest.mark.slow
def test_two_services_on_one_postgresql_never_run_a_job_twice(tmp_path, postgres_url, script):
    def service(home):
        env = script.env | {"WHALE_TOKEN": "shared"}
        return Server(tmp_path / home, "--cpu-devices", "2", database_url=postgres_url, env=env)

    with service("a") as first, service("a") as second, service("elsewhere") as third:
        services, archive = (first, second, third), archive_of(FILES)
        requests = [JOB, JOB, *[QUICK_JOB] * 5]
        ids = []
        for number, request in enumerate(requests):
            # Each is sent to all three, as a client's retries through a load balancer might be.
            order = services[number % 3 :] + services[: number % 3]
            (job_id,) = {one.submit(archive, key=str(number), **request).json()["id"] for one in order}
            ids.append(job_id)
        jobs = [third.finished(job_id) for job_id in ids]

        assert [job["exit_status"] for job in jobs] == [0, 0, 2, 2, 2, 2, 2]
        assert Counter(load[0] for load in script.loads()) == Counter(ids[:2])
        logs = "".join(one.log() for one in services)
        assert [logs.count(f"Job {job_id} started") for job_id in ids] == [1] * len(ids)
        assert "Step 4 of 4" in third.get(f"/v1/jobs/{ids[0]}/logs")["text"]
        assert second.client.get(f"/v1/jobs/{ids[0]}/model").status_code == 200
        assert "service that took the job" in problem(third.client.get(f"/v1/jobs/{ids[0]}/model"), 404)["message"]


def test_the_service_and_a_job_outlast_an_outage_of_postgresql(tmp_path, postgres_url, script):
    name = sa.make_url(postgres_url).database
    script.gate.touch()
    with Server(tmp_path, database_url=postgres_url, env=script.env) as server:
        job_id = server.submit(FILES, **JOB).json()["id"]
        runner = server.runner_of(job_id)
        runner.suspend()
        administer(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        try:
            administer(f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '{name}'")
            assert problem(server.client.get("/healthz"), 503)["code"] == "unavailable"
            assert problem(server.client.get("/v1/plans"), 503)["code"] == "unavailable"
            assert server.client.get("/metrics").status_code == 200
            until(lambda: "Cannot use the database" in server.log(), "the scheduler to notice")
            runner.kill()  # so the job ends while its result cannot be recorded
            until(lambda: not is_alive(runner.pid), "the job to end")
        finally:
            administer(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        assert "signal 9" in server.finished(job_id)["error"]
