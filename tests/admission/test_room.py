"""Two gateways and a Redis. No worker runs until the last test."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.load import closed_loop, post
from tests.harness import eventually

MAX_MEMORY = 32 * 2**20


@pytest.fixture(scope="module")
def gateways(shared_stack):
    stack = shared_stack
    for name in ("open", "patient", "large"):
        stack.add_puppet(name)
    for name in ("fifty", "three"):
        stack.add_puppet(name, queue={"max_jobs": {"fifty": 50, "three": 3}[name]})
    stack.add_puppet("narrow", queue={"max_bytes": 25_000})
    stack.start_redis("--maxmemory", MAX_MEMORY)
    return [stack.gateway(), stack.gateway()]


@pytest.fixture
def api(gateways):
    return gateways[0].api


def refused_for(response):
    assert response.status_code == 429, response.text
    assert int(response.headers["Retry-After"]) >= 1
    assert response.json()["code"] == "queue_full"
    return response.json()["limit"]


def cancel(api, job_ids):
    for job_id in job_ids:
        assert api.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "canceled"


def test_with_no_worker_jobs_are_accepted_and_know_their_position(api):
    jobs = [api.submit("open", n).json() for n in range(20)]

    assert [(job["position"], job["eta_s"]) for job in jobs] == [(n, None) for n in range(20)]
    cancel(api, [job["id"] for job in jobs[:5]])
    urgent = api.submit("open", "urgent", priority="high", deadline_s=600).json()
    assert urgent["position"] == 0
    assert api.job(jobs[-1]["id"])["position"] == 15
    cancel(api, [job["id"] for job in [*jobs[5:], urgent]])


def test_of_500_submits_at_once_through_two_gateways_exactly_50_are_accepted(gateways, api):
    request = post("/v1/models/fifty/jobs", {"input": "text"})

    def flood(gateway):
        return closed_loop(gateway.api.port, lambda _: request, clients=250, count=250)

    with ThreadPoolExecutor() as pool:
        replies = [reply for replies in pool.map(flood, gateways) for reply in replies]

    assert Counter(reply.status for reply in replies) == {202: 50, 429: 450}
    accepted = [reply.json() for reply in replies if reply.status == 202]
    assert sorted(job["position"] for job in accepted) == list(range(50))
    assert not any("Traceback" in gateway.log() for gateway in gateways)
    cancel(api, [job["id"] for job in accepted])


def test_a_backlog_of_low_jobs_crowds_out_no_others(api):
    accepted = [api.queue("three", "bulk", priority="low") for _ in range(3)]
    assert refused_for(api.submit("three", "bulk", priority="low")) == "max_jobs"

    accepted += [api.queue("three", "usual") for _ in range(3)]
    assert refused_for(api.submit("three", "usual")) == "max_jobs"
    cancel(api, [*accepted, api.queue("three", "urgent", priority="high")])


def test_room_is_counted_in_bytes_and_comes_back(api):
    first, second = (api.queue("narrow", "x" * 10_000) for _ in range(2))

    assert refused_for(api.submit("narrow", "x" * 10_000)) == "max_bytes"
    small = api.queue("narrow", "x")
    cancel(api, [first])
    cancel(api, [second, small, api.queue("narrow", "x" * 10_000)])


def test_a_deadline_passes_on_time_with_no_worker(api):
    polled = api.queue("patient", "polled", deadline_s=0.1)

    response = api.predict("patient", "waited for", deadline_s=0.3, wait_s=60)

    assert (response.status_code, response.json()["code"]) == (504, "expired")
    assert 0.3 <= response.json()["job"]["timings"]["queued_s"] < 10
    assert api.job(polled)["status"] == "expired"


def test_large_inputs_are_refused_while_redis_still_has_room_for_results(api, shared_stack):
    stack, text, accepted = shared_stack, "x" * 500_000, []
    for priority in ("low", "normal"):
        before = len(accepted)
        while (response := api.submit("large", text, priority=priority)).status_code == 202:
            accepted.append(response.json()["id"])
        assert refused_for(response) == "redis_memory"
        assert len(accepted) > before
    assert stack.redis.info("memory")["used_memory"] < 0.7 * MAX_MEMORY

    stack.worker("--models", "large,patient,open")
    stack.keeper()

    assert all(api.ended(job_id)["output"]["echo"] == text for job_id in accepted)
    eventually(lambda: not stack.leftovers())
    assert not stack.journal("patient") + stack.journal("open")
