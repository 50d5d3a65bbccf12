"""A batch on separate roles, which are killed under it."""

import shutil

from tests.batches.helpers import (
    add_shouter,
    answers,
    await_batch,
    chats,
    counts,
    create,
    ended,
    texts_seen,
)
from tests.harness import eventually
from tests.openai_api.clients import connect


def test_a_batch_survives_the_death_of_everything_and_then_the_loss_of_redis(stack, tmp_path):
    gates = [tmp_path / "first", tmp_path / "second"]
    texts = [f"line {n}" for n in range(300)]
    texts[100], texts[200] = map(str, gates)
    add_shouter(stack, "chat", replicas=2, batch={"max_size": 1})
    stack.environment["CELERIAC_FILES_URL"] = str(tmp_path / "files")
    redis, gateway = stack.start_redis(), stack.gateway()
    roles = [stack.keeper(), stack.worker(), gateway, redis]

    with connect("sync", gateway.api) as client:
        batch = create(client, chats("chat", texts))
        await_batch(client, batch, lambda batch: batch.request_counts.completed == 100)
        eventually(lambda: texts[200] in texts_seen(stack, "chat"))
        for role in roles:
            role.kill_tree()
        gates[0].touch()
        for role in roles:
            role.start()
        stack.keeper()
        gateway.api.await_ready("chat")
        await_batch(client, batch, lambda batch: batch.request_counts.completed == 200)
        runs_before_the_loss = texts_seen(stack, "chat")

        redis.kill_tree()
        shutil.rmtree(stack.folder / "appendonlydir")
        redis.start()
        gates[1].touch()
        batch = ended(client, batch)

        assert (batch.status, counts(batch)) == ("completed", (300, 300, 0))
        assert answers(client, batch) == [(str(n), it.upper()) for n, it in enumerate(texts)]
    # Only the two jobs that were running ran twice.
    finished = [it for it in runs_before_the_loss if it.startswith("line")]
    assert len(finished) == len(set(finished))
    assert eventually(lambda: not stack.leftovers())
