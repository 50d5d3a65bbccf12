import pytest

from celeriac import (
    DeadlineUnreachable,
    GatewayUnreachable,
    QueueFull,
    StoreUnavailable,
    UnknownModel,
)
from celeriac._client.retries import RetryPolicy

OUTAGE = GatewayUnreachable("away")
FULL = QueueFull("full", retry_after_s=5, limit="max_jobs", eta_s=None)
LATE = DeadlineUnreachable("late", retry_after_s=1, limit="deadline", eta_s=3)


def pause_s(policy, error, failing_s=0, jitter=0):
    return policy.pause_s(error, failing_s, now=100, jitter=jitter)


def test_pauses_double_up_to_two_seconds_and_end_with_retry_s():
    pauses = []
    while (pause := pause_s(RetryPolicy(6), OUTAGE, sum(pauses))) is not None:
        pauses.append(pause)

    assert pauses == pytest.approx([0.05, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 2, 0.8])


def test_jitter_only_lengthens_a_retry_after():
    assert [pause_s(RetryPolicy(30), FULL, jitter=jitter) for jitter in (0, 1)] == [5, 6.25]


@pytest.mark.parametrize("policy", [RetryPolicy(4), RetryPolicy(30, until=104)])
def test_a_retry_after_past_the_callers_time_is_not_slept_through(policy):
    assert pause_s(policy, FULL) is None


def test_a_mistake_is_never_sent_again():
    assert pause_s(RetryPolicy(30, refusals="outwait"), UnknownModel("m")) is None


def test_an_unreachable_deadline_is_not_retried_for_a_caller_who_waits():
    assert pause_s(RetryPolicy(30), LATE) is None


def test_a_job_with_a_deadline_retries_outages_but_not_refusals():
    policy = RetryPolicy(30, refusals="raise")

    assert (pause_s(policy, StoreUnavailable()), pause_s(policy, FULL)) == (1, None)


def test_bulk_work_outwaits_refusals_but_not_outages():
    policy = RetryPolicy(30, refusals="outwait")

    assert [pause_s(policy, error, failing_s=3600) for error in (FULL, LATE, OUTAGE)] == [
        5,
        2,
        None,
    ]
