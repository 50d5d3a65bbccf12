-- Every key that Celeriac keeps in Redis, and how long it lives. Changing the meaning of one
-- needs a new format version and a migration: see startup.py.

local HIGH, NORMAL, LOW, LOWEST = 1, 2, 3, 4
local LIST_SUFFIX = { '', '\006\0223', '\006\0226', '\006\0229' }
local LEVEL = { ':1', ':2', ':3', ':4' }

-- Making a string costs Lua about as much as a command does, so a model's keys are made once.
local function by_model(prefix, suffixes)
  local known = {}
  return function(model, level)
    local names = known[model]
    if not names then
      names = { [0] = prefix .. model }
      for i = 1, suffixes and #suffixes or 0 do names[i] = prefix .. model .. suffixes[i] end
      known[model] = names
    end
    return names[level or 0]
  end
end

local key = {
  format = 'celeriac:format', -- string: the format version; for ever
  specs = 'celeriac:specs', -- hash: model -> its spec; until the model is removed
  signatures = 'celeriac:signatures', -- hash: model -> tensors in and out; likewise
  removed = 'celeriac:removed', -- set: removed models; until their jobs have been failed
  paused = 'celeriac:paused', -- set: the models whose totals say so, to list them; until resumed
  lease_ends = 'celeriac:lease_ends', -- sorted set: replica -> end of its lease; until released
  replicas = 'celeriac:replicas', -- hash: replica -> its state and costs; likewise
  last_tick = 'celeriac:last_tick', -- string: when Redis was last seen to be serving
  expiring = 'celeriac:expiring', -- sorted set: job -> its deadline, or 0 if its run has ended
  deferred = 'celeriac:deferred', -- sorted set: job -> its Celery eta; until then
  listeners = 'celeriac:listeners', -- hash: job -> processes that poll it; until the job ends
  callers = 'celeriac:callers', -- hash: API key's name -> its waiting jobs; while it has any
  -- list: "<job> <size> <usage>" for each ended job, until it is archived. The size is there for
  -- a large entry, and is 0 for one without history. The usage is there if the entry may go first.
  outcomes = 'celeriac:outcomes',
  keeper_seen = 'celeriac:keeper_seen', -- string: there for a day after a keeper has archived
  archived = 'celeriac:archived', -- sorted set: groups of archived ids -> when their results go
  transient = 'celeriac:transient', -- string: there while results without history are
  idempotency_order = 'celeriac:idempotency_order', -- list: idempotency keys, oldest first
  samples = 'celeriac:samples', -- list: timings of ended jobs; until they are added to counters
  samples_added = 'celeriac:samples_added', -- string: how many have been; for ever
  counters_copied = 'celeriac:counters_copied', -- string: there until the next copy is due
  api_keys = 'celeriac:api_keys', -- string: a copy of the keys' digests, for when SQL is down
  gateways = 'celeriac:gateways', -- hash: gateway -> how busy it is; while it keeps reporting
  malformed = 'celeriac:malformed', -- list: the latest unreadable messages, for an operator
  cluster_changed = 'celeriac:cluster_changed', -- channel: a model or a replica has changed
  barrier = 'celeriac:barrier', -- channel: nobody listens; a write for WAIT to wait for
}

-- list: kombu's queue at one of its four priorities, consumed from the right. It holds stock
-- clients' messages, and a placeholder for each job in `order`.
key.list = by_model('model.', LIST_SUFFIX)
-- sorted sets: waiting job -> its start tag. One for all callers, and one for each API key.
key.order = by_model('celeriac:order:', LEVEL)
function key.own_order(job) return key.order(job.model, job.level) .. ':' .. job.caller end
-- hash: API key -> its finish tag, and ':passed' and ':barrier'; until `order` is empty.
key.shares = by_model('celeriac:shares:', LEVEL)
-- sorted set: job with a deadline -> the count of ':passed' at which no more jobs may pass it.
key.slack = by_model('celeriac:slack:', LEVEL)
-- sorted set: job -> the most other jobs that it can run beside and be on time; until it ends.
key.tolerances = by_model('celeriac:tolerances:')
-- sorted set: waiting run that another pipeline called -> minus its depth; until it is claimed.
key.nested = by_model('celeriac:nested:')
-- sorted set: jobs whose list `celery purge` deleted; until they are canceled.
key.purged = by_model('celeriac:purged:')
-- strings, in MessagePack: see `totals_of` and `batches_of`; until the model is removed, but a
-- paused one keeps its totals.
key.totals = by_model('celeriac:sums:')
key.batches = by_model('celeriac:batches:')
-- list of at most one item: wakes one idle replica; until one takes it.
key.wakeup = by_model('celeriac:wakeup:')
-- hash: counters and histogram buckets; until the model is removed. The 'newer' and 'older'
-- copies, each with its time under 'at', give recent rates.
function key.counters(model, copy)
  return 'celeriac:tally:' .. model .. (copy and ':' .. copy or '')
end

-- string: the job's record in MessagePack, then its payload if that is small; until the job ends.
function key.job(id) return 'celeriac:job:' .. id end
-- string: a large payload, until the job ends; or a failed job's, until it is archived.
function key.payload(id) return 'celeriac:message:' .. id end
-- list: the events of a job that is streamed; until ten minutes after it ends.
function key.events(id) return 'celeriac:events:' .. id end
-- string: what a running job's model last said of its progress; until that attempt ends.
function key.progress(id) return 'celeriac:progress:' .. id end
-- string: Celery's result entry, with the record under "celeriac"; until a while after archiving.
function key.result(id) return 'celery-task-meta-' .. id end
-- hash: step -> its outline ('' while live). string: a step's result entry. Until the run ends.
function key.steps(id) return 'celeriac:steps:' .. id end
function key.step_result(id) return 'celeriac:step:' .. id end
-- string: a revoke that came before its job's message was seen; until then, or a week.
function key.revoked(id) return 'celeriac:revoked:' .. id end
-- string: "<request digest> <job id>"; a day, or less when memory is short.
function key.idempotency(digest) return 'celeriac:idempotency:' .. digest end
-- string: a large value on its way in; a minute after its last part.
function key.upload(name) return 'celeriac:upload:' .. name end

-- hash: 'epoch' -> the replica's latest recovery, 'dropped' -> its jobs that ended elsewhere,
-- 'stopping' -> the model of each of those that still counts as running, 'streamed' -> its jobs
-- that have got a reader. A replica may claim only while this exists.
function key.lease(replica) return 'celeriac:lease:' .. replica end
-- hash: job -> "<start in microseconds> <batch size>", which is the token that settling it takes.
function key.held(replica) return 'celeriac:held:' .. replica end

-- An outbox ('webhooks' or 'continuations') holds work that follows an outcome, until it is done.
function key.due(outbox) return 'celeriac:' .. outbox .. ':due' end -- sorted set: job -> next try
function key.tries(outbox) return 'celeriac:' .. outbox .. ':tries' end -- hash: job -> count
function key.outbox_entry(outbox, id) return 'celeriac:' .. outbox .. ':entry:' .. id end -- string

-- channel: outcomes and events for one process that waits for them.
function key.listener(name) return 'celeriac:wake:' .. name end
