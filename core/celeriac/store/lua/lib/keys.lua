-- Every key that Celeriac keeps in Redis, and how long it lives. Changing the meaning of one
-- needs a new FORMAT_VERSION in connection.py.

local HIGH, NORMAL, LOW, LOWEST = 1, 2, 3, 4
local LIST_SUFFIX = { '', '\006\0223', '\006\0226', '\006\0229' }
-- Lua formats every number as a float, which is slow enough to matter once for each job.
local LEVEL = { '1', '2', '3', '4' }

local key = {
  format = 'celeriac:format', -- string: the format version; for ever
  models = 'celeriac:models', -- hash: name -> spec; until the model is removed
  signatures = 'celeriac:signatures', -- hash: name -> tensors in and out; likewise
  removed = 'celeriac:removed', -- set: removed models; until their jobs have been failed
  leases = 'celeriac:leases', -- sorted set: replica -> end of its lease; until released
  replicas = 'celeriac:replicas', -- hash: replica -> its state and costs; likewise
  deadlines = 'celeriac:deadlines', -- sorted set: job -> deadline; until the job ends
  countdowns = 'celeriac:countdowns', -- sorted set: job -> its Celery eta; until then
  outcomes = 'celeriac:outcomes', -- list: ended jobs; until the keeper archives them
  archived = 'celeriac:archived', -- sorted set: runs of archived ids -> when their results expire
  idempotency_order = 'celeriac:idempotency_order', -- list: idempotency keys, oldest first
  callers = 'celeriac:callers', -- hash: API key's name -> its waiting jobs; while it has any
  api_keys = 'celeriac:api_keys', -- string: a copy of the keys' digests, for when SQL is down
  gateways = 'celeriac:gateways', -- hash: gateway -> how busy it is; while it keeps reporting
  timings = 'celeriac:timings', -- list: succeeded jobs' timings; until they are added to tallies
  tallies_copied = 'celeriac:tallies_copied', -- string: there until the next copy is due
  malformed = 'celeriac:malformed', -- list: the latest unreadable messages, for an operator
}

-- list: kombu's queue of Celery messages at one of its four priorities. Consumed from the right.
function key.queue(model, level) return 'model.' .. model .. LIST_SUFFIX[level] end
-- sorted set: queued job -> creation time. Gives positions without searching the list.
function key.waiting(model, level) return 'celeriac:waiting:' .. model .. ':' .. LEVEL[level] end
-- set: jobs whose message in the list is no longer wanted; until the message is gone.
function key.marks(model, level) return 'celeriac:marks:' .. model .. ':' .. LEVEL[level] end
-- hash: level -> bytes waiting, and 'turn' -> contested claims; until the model is removed.
function key.totals(model) return 'celeriac:totals:' .. model end
-- hashes: replica -> jobs that it holds, and -> when it last claimed; while it holds any.
function key.running(model) return 'celeriac:running:' .. model end
function key.claimed_at(model) return 'celeriac:claimed_at:' .. model end
-- sorted set: job -> the most other jobs that it can run beside and be on time; until it ends.
function key.tolerances(model) return 'celeriac:tolerances:' .. model end
-- sorted set: waiting run that another pipeline called -> minus its depth; until it is claimed.
function key.nested(model) return 'celeriac:nested:' .. model end
-- hash: counters and histogram buckets, for metrics; until the model is removed. The 'newer' and
-- 'older' copies, each with its time under 'at', give recent rates.
function key.tally(model, copy) return 'celeriac:tally:' .. model .. (copy and ':' .. copy or '') end
-- list of at most one item: wakes one idle replica; until one takes it.
function key.bell(model) return 'celeriac:bell:' .. model end

-- string: the job's record (jobs.Record); until the job ends.
function key.job(id) return 'celeriac:job:' .. id end
-- string: Celery's result entry, with the record under "celeriac"; expires once archived.
function key.result(id) return 'celery-task-meta-' .. id end
-- string: a message that is large, a stock client's or a nested run's; until the job ends, or if
-- it failed, until it is archived.
function key.message(id) return 'celeriac:message:' .. id end
-- hashes: step -> its outline ('' while live), and -> its result entry; until the run ends.
function key.steps(id) return 'celeriac:steps:' .. id end
function key.step_results(id) return 'celeriac:step_results:' .. id end
-- string: a revoke that came before its job's message was seen; until then, or a week.
function key.revoked(id) return 'celeriac:revoked:' .. id end
-- string: "<request digest> <job id>"; a day, or less when memory is short.
function key.idempotency(digest) return 'celeriac:idempotency:' .. digest end

-- hash: job -> message, for the jobs under one replica's lease; until each is settled.
function key.held(replica) return 'celeriac:held:' .. replica end
-- list: held jobs that ended elsewhere; until the replica next asks.
function key.dropped(replica) return 'celeriac:dropped:' .. replica end

-- An outbox ('webhooks' or 'continuations') holds work that follows an outcome, until it is done.
function key.due(outbox) return 'celeriac:' .. outbox .. ':due' end -- sorted set: job -> next try
function key.letters(outbox) return 'celeriac:' .. outbox .. ':letters' end -- hash: job -> payload
function key.tries(outbox) return 'celeriac:' .. outbox .. ':tries' end -- hash: job -> count

-- Channels: one per process that waits for outcomes, and one for changes of models or replicas.
function key.wake(listener) return 'celeriac:wake:' .. listener end
key.fleet_changed = 'celeriac:fleet_changed'
