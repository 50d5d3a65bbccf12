-- Finds what has fallen due. Also wakes replicas for Celery clients, which send no signal.
-- args: grace_s, watched = [models]
-- Returns {replicas whose leases ran out, jobs to expire, deferred jobs of removed models}.

-- Ticks come many times a second. A longer gap means that Redis was stalled, down or cut off, and
-- that no worker could have renewed a lease.
local STALL_S, STAMP_EVERY_S = 2, 0.5

local gap_s = math.abs(now - (call('GET', key.last_tick) or 0))
if gap_s > STAMP_EVERY_S then call('SET', key.last_tick, now) end
for _, replica in ipairs(gap_s > STALL_S and call('ZRANGE', key.lease_ends, 0, -1) or {}) do
  call('ZADD', key.lease_ends, 'GT', now + args.grace_s, replica)
end

local unserved = {}
for _, id in ipairs(due_by_now(key.deferred, CHUNK)) do
  local job = split(call('GET', key.job(id)))
  if call('HEXISTS', key.specs, job.model) == 1 then
    call('ZREM', key.deferred, id)
    put_in_front(job)
  else
    table.insert(unserved, id)
  end
end

for _, model in ipairs(args.watched) do
  if filled_lists(model) > 0 then wake_replica(model) end
end
return { due_by_now(key.lease_ends, CHUNK), due_by_now(key.expiring, CHUNK), unserved }
