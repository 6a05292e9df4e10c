"""Searches that are slow, crash or are interrupted. A config needs TensorFlow, which leaves time to stop its worker."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from tests.api import samples
from tests.api.server import Server, is_alive, problem, until

SLOW = {"model": samples.CONFIG, "cluster": "2xT4", "batch_size": 4}


def polled(server, response):
    assert response.status_code == 202, response.text
    until(lambda: server.client.get(response.headers["Location"]).status_code != 202, "an answer")
    return server.client.get(response.headers["Location"])


def test_a_full_queue_answers_429_and_a_crash_ends_one_request(tmp_path, database_url):
    with Server(tmp_path, "--workers", "1", "--queue", "1", database_url=database_url) as server:
        running = server.client.post("/v1/plans?wait=0", json=SLOW)
        (worker,) = until(server.workers, "a worker")
        os.kill(worker, signal.SIGSTOP)
        waiting = server.client.post("/v1/plans?wait=0", json=samples.request())
        assert waiting.json()["status"] == "queued"

        refused = server.client.post("/v1/plans", json=samples.request(batch_size=16))
        assert problem(refused, 429)["code"] == "busy" and int(refused.headers["Retry-After"]) >= 1
        assert server.client.post("/v1/plans?wait=0", json=SLOW).json()["id"] == running.json()["id"]
        assert server.get("/v1/plans")["total"] == 0 and server.workers() == [worker]

        os.kill(worker, signal.SIGKILL)
        crash = problem(polled(server, running), 500)
        assert crash["code"] == "crashed" and "signal 9" in crash["message"]
        assert polled(server, waiting).json()["estimate"]["fits"]
        assert server.client.post("/v1/plans?wait=0", json=SLOW).status_code == 202  # a failure is not remembered


def test_a_time_out_ends_the_worker(tmp_path, database_url):
    with Server(tmp_path, "--timeout", "0.1", database_url=database_url) as server:
        assert problem(server.client.post("/v1/plans?wait=200", json=SLOW), 504)["code"] == "timeout"
        assert server.workers() == [] and server.get("/healthz")["status"] == "ok"


def test_stopping_tells_those_who_wait_where_to_poll(tmp_path):
    with Server(tmp_path) as server, ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.client.post, "/v1/plans?wait=200", json=SLOW)
        (worker,) = until(server.workers, "a worker")
        os.kill(worker, signal.SIGSTOP)
        server.process.send_signal(signal.SIGINT)
        assert waiting.result().status_code == 202
        assert server.process.wait() == 0 and not is_alive(worker) and "Traceback" not in server.log()


def test_workers_do_not_outlive_a_killed_service(tmp_path):
    with Server(tmp_path) as server:
        server.client.post("/v1/plans?wait=0", json=SLOW)
        (worker,) = until(server.workers, "a worker")
        server.kill()
        until(lambda: not is_alive(worker), "the worker to end")
        assert server.start().get("/v1/profiles")["total"] == 0  # so it did not end by finishing
