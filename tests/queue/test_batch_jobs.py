"""Two keepers may both queue a line of a batch, if one has lost its lease and doesn't know yet."""

import msgspec

from celeriac._jobs import new_job_id
from celeriac._queue.submissions import Submission
from tests.queue.parts import MODEL, on_a_queue


@on_a_queue
async def test_a_job_that_is_queued_again_under_its_id_runs_once(queue):
    job_id, replica = new_job_id(), await queue.replica()
    submission = Submission(MODEL, msgspec.Raw(b"0"), in_batch=True)

    for _ in range(2):
        await queue.producer.submit(job_id, submission)
    ran = await queue.run(replica, 5)
    _, again = await queue.producer.submit(job_id, submission)

    assert ([record.id for record in ran], again.record.status) == ([job_id], "succeeded")
    assert queue.stack.leftovers() == []
