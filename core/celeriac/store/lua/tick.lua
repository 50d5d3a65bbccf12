-- Does what has fallen due: deadlines, countdowns and leases. Rings for stock producers, who don't.
-- args: reap, watched = [models]
-- Returns whether more is due.

local LOST = { code = 'model_crashed', message = 'The worker was lost each time it ran this job.' }

local overdue = due_by_now(key.deadlines, CHUNK)
for _, id in ipairs(overdue) do
  call('ZREM', key.deadlines, id)
  local job = load_job(id)
  if job then interrupt(job, 'expired', EXPIRED) end
end

local ready = due_by_now(key.countdowns, CHUNK)
for _, id in ipairs(ready) do
  call('ZREM', key.countdowns, id)
  local job, message = load_job(id), call('GET', key.message(id))
  if job and not spec_of(job.model) then
    interrupt(job, 'failed', removal_of(job.model))
  elseif job and message then
    start_waiting(job, message, 'RPUSH')
  end
end

for _, replica in ipairs(args.reap and due_by_now(key.leases, CHUNK) or {}) do
  release(replica, LOST)
end

for _, model in ipairs(args.watched) do
  if has_messages(model) then ring(model) end
end
return (#overdue == CHUNK or #ready == CHUNK) and 1 or 0
