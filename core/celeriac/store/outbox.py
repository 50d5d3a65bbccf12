"""Work that follows an outcome. It is posted atomically with the outcome and done at least once."""

from dataclasses import dataclass
from typing import Literal

from celeriac.store.scripts import Call, call, ignore

Outbox = Literal["webhooks", "continuations"]


@dataclass(frozen=True, slots=True)
class Letter:
    outbox: Outbox
    job_id: str
    payload: bytes
    tries: int


def take(outbox: Outbox, limit: int, hold_s: float) -> Call[list[Letter]]:
    return call(
        "take_letters",
        lambda reply: [Letter(outbox, id.decode(), payload, tries) for id, payload, tries in reply],
        outbox=outbox,
        limit=limit,
        hold_s=hold_s,
    )


def close(letter: Letter) -> Call[None]:
    return call("close_letter", ignore, outbox=letter.outbox, id=letter.job_id)


def postpone(letter: Letter, delay_s: float, tries: int) -> Call[None]:
    return call(
        "close_letter",
        ignore,
        outbox=letter.outbox,
        id=letter.job_id,
        retry_in_s=delay_s,
        tries=tries,
    )
