"""Callers, replicas and upkeep at once, their calls shuffled by a seed, some lost and some late.

The model is a few tables of what must be true. They are checked against Redis after every call.
"""

import asyncio
import base64
import json
import random
from collections import Counter
from contextlib import suppress

import msgspec
import pytest

from celeriac._cluster import Cluster, ModelSpec, ReplicaInfo
from celeriac._jobs import JobError, Progress, decode_entry, uuid7
from celeriac._queue import archive, leases, lookup, outbox, registry
from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.connection import Connection
from celeriac._queue.consumer import Consumer
from celeriac._queue.enqueue import Enqueuer
from celeriac._queue.settlements import CANCELED, Outcome
from celeriac._queue.submissions import Submission
from celeriac._queue.upkeep import Upkeep
from celeriac.errors import CeleriacError, StoreUnavailable

SPECS = {
    name: ModelSpec(name, name, max_jobs=30, max_bytes=2**20) for name in ("python", "pipeline")
}
LIST_SUFFIXES = ["", "\x06\x163", "\x06\x166", "\x06\x169"]
LASTING = {"specs", "sums", "batches", "tally", "counters_copied", "samples_added", "last_tick"}
LASTING |= {"idempotency", "idempotency_order", "events", "revoked", "wakeup"}
ACTS = 60

# Everything that the checks need, in one call.
SNAPSHOT = """
local found = {}
for _, key in ipairs(redis.call('KEYS', '*')) do
  local kind = redis.call('TYPE', key).ok
  if kind == 'zset' then found[key] = redis.call('ZRANGE', key, 0, -1)
  elseif key:find('^celeriac:held:') then found[key] = redis.call('HKEYS', key)
  elseif key == 'celeriac:callers' or key:find('^celeriac:lease:') then
    found[key] = redis.call('HGETALL', key)
  elseif key:find('^celeriac:progress:') then found[key] = 1
  elseif kind == 'list' and not key:find('samples') then
    found[key] = redis.call('LRANGE', key, 0, -1)
  elseif key:find('^celeriac:job:') then
    found[key] = select(2, cmsgpack.unpack_one(redis.call('GET', key)))
  elseif key:find('^celeriac:sums:') or key:find('^celeriac:batches:') then
    found[key] = cmsgpack.unpack(redis.call('GET', key))
  end
end
return cmsgpack.pack(found)
"""


class Network(Connection):
    """Lets other calls go first. It may lose a call or its reply, or deliver a claim very late."""

    def __init__(self, world):
        super().__init__()
        self.world = world

    async def send(self, *commands):
        world, fate = self.world, self.world.rng.random()
        for _ in range(world.rng.randrange(6)):
            await asyncio.sleep(0)
        if world.is_stormy and fate < 0.03:
            world.late += [commands] if "_exchange" in str(commands[0][:2]) else []
            raise StoreUnavailable
        replies = world.deliver(commands)
        if world.is_stormy and fate < 0.06:
            raise StoreUnavailable
        return replies

    def is_open(self):
        return True

    def reconnect(self):
        pass

    async def sleep(self, _seconds):
        await asyncio.sleep(0)

    async def call_blocking(self, function, *args):
        return function(*args)


class World:
    def __init__(self, stack, seed):
        self.stack, self.rng = stack, random.Random(seed)
        self.direct, self.redis = BlockingConnection(stack.redis_access), Network(self)
        self.enqueuer = Enqueuer(self.redis, None, Cluster)
        self.is_stormy, self.late, self.serial = False, [], 0
        self.consumers, self.purged = {}, False
        self.inputs, self.accepted, self.hooked, self.streams = {}, set(), set(), set()
        self.outcomes, self.archived, self.stock, self.seen = {}, Counter(), [], {}

    def deliver(self, commands):
        replies = self.direct.run(self.direct.send(*commands))
        self.check(
            msgspec.msgpack.decode(self.direct.run(self.direct.command("EVAL", SNAPSHOT, 0)))
        )
        return replies

    def check(self, found):
        def under(prefix):
            return {
                k.removeprefix(prefix): v for k, v in (found or {}).items() if k.startswith(prefix)
            }

        jobs, orders = under("celeriac:job:"), under("celeriac:order:")
        self.seen |= jobs
        lanes = {lane: ids for lane, ids in orders.items() if lane.count(":") == 1}
        waiting = [i for ids in (*lanes.values(), *under("celeriac:purged:").values()) for i in ids]
        held = [job_id for ids in under("celeriac:held:").values() for job_id in ids]
        deferred = under("celeriac:deferred").get("", [])
        assert sorted(waiting + held + deferred) == sorted(jobs), "each live job is in one place"

        keyed = [job_id for lane, ids in orders.items() if lane not in lanes for job_id in ids]
        assert sorted(keyed) == sorted(job_id for job_id in waiting if jobs[job_id].get("caller"))
        quotas = dict(lookup.pairs(under("celeriac:callers").get("", [])))
        counted = Counter(jobs[i]["caller"] for i in keyed if not jobs[i].get("parent"))
        assert {caller: int(count) for caller, count in quotas.items()} == counted
        assert under("celeriac:progress:").keys() <= set(held)
        leases = [dict(lookup.pairs(flat)) for flat in under("celeriac:lease:").values()]
        stopping = [model for lease in leases for model in lease.get("stopping", "").split()]
        for model in SPECS:
            batches = under("celeriac:batches:").get(model) or {}
            running = sum(jobs[job_id]["model"] == model for job_id in held)
            assert sum(size for size, _ in batches.values()) == running + stopping.count(model)
            for level, suffix in enumerate(LIST_SUFFIXES, 1):
                here = [
                    j for j in map(jobs.get, waiting) if (j["model"], j["level"]) == (model, level)
                ]
                sums = under("celeriac:sums:").get(model, [0] * 4)
                assert sums[level - 1] == sum(job["size"] for job in here)
                placeholders = under("model.").get(model + suffix, []).count("-")
                ordered = len(lanes.get(f"{model}:{level}", []))
                assert placeholders == ordered or self.purged

        for job_id, *_ in map(str.split, under("celeriac:outcomes").get("", [])):
            entry = self.stack.redis.get(f"celery-task-meta-{job_id}")
            assert self.outcomes.setdefault(job_id, entry) == entry, "an outcome never changes"
        assert jobs.keys().isdisjoint(self.outcomes)
        assert self.seen.keys() <= jobs.keys() | self.outcomes.keys(), "no job vanishes"

    def new_id(self):
        self.serial += 1
        return uuid7(self.serial, 0, bytes(8))

    async def submit(self, parent=None):
        rng, job_id = self.rng, self.new_id()
        model = rng.choice(list(SPECS))
        self.inputs[job_id] = job_id + "x" * rng.choice([0, 0, 0, 20_000])
        submission = Submission(
            model,
            msgspec.Raw(json.dumps(self.inputs[job_id]).encode()),
            priority=rng.choice(["high", "normal", "normal", "low"]),
            deadline_s=rng.choice([None, None, None, 1e-6, 600]),
            webhook=rng.choice([None, None, "http://127.0.0.1/"]),
            idempotency_key=None if parent else rng.choice([None, job_id]),
            caller=rng.choice([None, "a", "b"]),
            max_queued=None,
            parent=parent,
            streamed=rng.random() < 0.3,
        )
        await self.enqueuer.enqueue(job_id, submission, SPECS[model], None)
        self.accepted.add(job_id)

    async def send_stock_message(self):
        """Sometimes one that was sent before."""
        if not self.stock or self.rng.random() < 0.8:
            self.stock.append(job_id := self.new_id())
            self.inputs[job_id] = job_id
        job_id = self.rng.choice(self.stock[-2:])
        body = base64.b64encode(json.dumps([[job_id], {}, {}]).encode()).decode()
        queue = "model.python" + self.rng.choice(LIST_SUFFIXES)
        await self.redis.command(
            "LPUSH", queue, json.dumps({"headers": {"id": job_id}, "body": body})
        )

    async def cancel(self):
        await lookup.interrupt_ids(self.redis, self.some_ids(), CANCELED)

    async def revoke(self):
        await lookup.revoke(self.redis, self.some_ids())

    async def poll(self):
        await lookup.read(self.redis, [lookup.Query(i, "listener") for i in self.some_ids()])

    async def cancel_backlog(self):
        model, caller = self.rng.choice(list(SPECS)), self.rng.choice([None, "a", "b", "b"])
        await lookup.interrupt_backlog(self.redis, model, CANCELED, caller)

    async def pause_or_resume(self):
        await registry.set_paused(self.redis, self.rng.choice(list(SPECS)), self.rng.random() < 0.3)

    async def purge(self):
        self.purged = True
        await self.redis.command("DEL", "model.python" + self.rng.choice(LIST_SUFFIXES))

    async def deliver_a_late_call(self):
        if self.late:
            self.deliver(self.late.pop(self.rng.randrange(len(self.late))))

    async def let_a_lease_run_out(self):
        await self.redis.command(
            "ZADD", "celeriac:lease_ends", "XX", 0, self.rng.choice(["r0", "r1"])
        )

    async def keep(self):
        await Upkeep(self.redis).tick()
        batch = await archive.unarchived(self.redis)
        await archive.mark_archived(self.redis, batch, 600)
        self.archived.update(batch.ids if not self.is_stormy else ())

    async def work(self, name):
        """A replica's turn. Its output names the input and the claim that it came from."""
        rng, consumer = self.rng, self.consumers.setdefault(name, Consumer(name, self.redis))
        await leases.renew(self.redis, [ReplicaInfo(name, "w", 0, "cpu", {})], announce=False)
        for job in list(consumer.running.values()):
            record, luck = job.record, rng.random()
            if record.level == 2:
                consumer.report(record.id, Progress(luck, None))
            if record.streamed:
                self.streams.add(record.id)
                consumer.log(record.id, job.logged)
            if self.is_stormy and luck < 0.4:
                if record.model == "pipeline" and record.depth < 2:
                    with suppress(CeleriacError):
                        await self.submit(parent=record)
                continue
            outcome = Outcome("succeeded", output=json.dumps(job.payload.decode()).encode())
            if self.is_stormy and luck < 0.6:
                failed = Outcome("failed", JobError("model_error", ""))
                outcome = rng.choice([failed, Outcome("deferred", until_at=1.0)])
            outcome.steps = [] if record.model == "pipeline" else None
            consumer.finish(record.id, outcome)
        for model in SPECS:
            room, nested_room = rng.randint(1, 4), rng.randrange(2)
            await consumer.exchange(model, room, len(consumer.running), nested_room=nested_room)

    async def serve(self, name):
        for _ in range(ACTS // 2):
            with suppress(StoreUnavailable):
                await self.work(name)
            if self.rng.random() < 0.1:
                await self.replace(name, JobError("model_crashed", ""))

    async def replace(self, name, error):
        self.late = []  # A process that is gone sends no more.
        while name in self.consumers:
            with suppress(StoreUnavailable):
                await leases.release(
                    self.redis, leases.Exit(name, "crashed" if error else "stopped", error)
                )
                del self.consumers[name]

    async def act(self, weights):
        for act in self.rng.choices(list(weights), list(weights.values()), k=ACTS):
            with suppress(CeleriacError):
                await act()

    def some_ids(self):
        return self.rng.sample(list(self.inputs)[-12:], min(2, len(self.inputs)))

    async def run(self, with_purges):
        await registry.register(self.redis, SPECS.values())
        self.is_stormy = True
        callers = {self.submit: 5, self.send_stock_message: 1}
        others = {
            self.cancel: 3,
            self.poll: 3,
            self.revoke: 1,
            self.cancel_backlog: 1,
            self.keep: 3,
            self.pause_or_resume: 1,
        }
        others |= {
            self.deliver_a_late_call: 3,
            self.let_a_lease_run_out: 1,
            self.purge: with_purges,
        }
        await asyncio.gather(
            self.act(callers),
            self.act(callers),
            self.act(others),
            self.serve("r0"),
            self.serve("r1"),
        )
        self.is_stormy = False
        for model in SPECS:
            await registry.set_paused(self.redis, model, False)
        for _ in range(100):
            for name in ("r0", "r1"):
                await self.work(name)
            await self.keep()
            if not self.stack.redis.keys("celeriac:job:*") + self.stack.redis.keys("model.*"):
                break
        for name in ("r0", "r1"):
            await self.replace(name, None)
        await self.keep()


@pytest.mark.parametrize("seed", range(4))
def test_each_job_gets_one_outcome_and_no_key_is_left(empty_stack, seed):
    world, redis = World(empty_stack, seed), empty_stack.redis

    asyncio.run(world.run(with_purges=seed % 2))

    assert world.accepted <= world.seen.keys() == world.outcomes.keys()
    assert max(world.archived.values()) == 1
    jobs = {job_id: decode_entry(entry) for job_id, entry in world.outcomes.items()}
    statuses = Counter(job.record.status for job in jobs.values())
    assert statuses.keys() == {"succeeded", "failed", "canceled", "expired"}
    for job_id, job in jobs.items():
        if job.record.status == "succeeded" and not job.record.stock:
            assert json.loads(json.loads(bytes(job.output))) == [world.inputs[job_id], {}]
    for job_id in world.streams:
        log = list(map(int, redis.lrange(f"celeriac:events:{job_id}", 0, -1)))
        assert log == list(range(len(log))), "no event is lost, repeated or out of turn"
        assert redis.ttl(f"celeriac:events:{job_id}") != -1
        assert log or jobs[job_id].record.status != "succeeded"

    run = world.direct.run
    hooks = run(outbox.take(world.direct, "webhooks", 1000, 60))
    assert {hook.job_id for hook in hooks} == {i for i, job in jobs.items() if job.record.webhook}
    for entry in hooks + run(outbox.take(world.direct, "continuations", 1000, 60)):
        run(outbox.close(world.direct, entry))
    keys = [key.decode() for key in redis.keys("celeriac:*")]
    uploads = [key for key in keys if ":upload:" in key and redis.ttl(key) > 0]
    kinds = {key.split(":")[1] for key in keys if key not in uploads}
    assert kinds - LASTING == {"archived", "keeper_seen"}
