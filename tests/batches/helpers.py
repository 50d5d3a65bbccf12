"""Batches, as a user of the `openai` client makes and reads them."""

import json

from tests.harness import ROOT, eventually
from tests.openai_api.clients import said

CHAT = "/v1/chat/completions"
ENDINGS = ("completed", "failed", "expired", "cancelled")


def add_shouter(stack, name, **manifest):
    options = {"journal": str(stack.folder / f"{name}.texts")}
    files, source = [ROOT / "tests/models/shouter.py"], "shouter.py:Shouter"
    stack.add_model(name, files, runtime="python", source=source, options=options, **manifest)


def texts_seen(stack, name):
    return (stack.folder / f"{name}.texts").read_text().splitlines()


def line(custom_id, body, url=CHAT):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def chats(model, texts):
    return [line(str(n), {"model": model, "messages": said(it)}) for n, it in enumerate(texts)]


def upload(client, lines):
    return client.files.create(file=("lines.jsonl", "\n".join(lines).encode()), purpose="batch")


def create(client, lines, endpoint=CHAT, **fields):
    file = upload(client, lines)
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields
    )


def await_batch(client, batch, condition):
    return eventually(lambda: condition(now := client.batches.retrieve(batch.id)) and now)


def ended(client, batch):
    return await_batch(client, batch, lambda batch: batch.status in ENDINGS)


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def results(client, file_id):
    return list(map(json.loads, client.files.content(file_id).content.splitlines()))


def answers(client, batch):
    return [
        (it["custom_id"], it["response"]["body"]["choices"][0]["message"]["content"])
        for it in results(client, batch.output_file_id)
    ]
