-- Tidies what no replica will: marked messages, purged jobs, and the jobs of removed models.
-- Also forgets old idempotency keys, and copies the tallies now and then.
-- Returns whether more is left.

local PURGED = { code = 'canceled', message = 'The queue was purged.' }
local COPY_TALLIES_EVERY_S = 10
-- Above where archived results are deleted, and below where admission refuses.
local IDEMPOTENCY_MEMORY_CEILING = 0.35
local IDEMPOTENCY_SURE_S = 600
local budget = CHUNK

-- Returns the id of the first message that stays, if any does.
local function drop_marked(model, level)
  while budget > 0 do
    local head = call('LINDEX', key.queue(model, level), -1)
    local id = head and id_of(head)
    if not id or call('SREM', key.marks(model, level), id) == 0 then return id end
    call('RPOP', key.queue(model, level))
    budget = budget - 1
  end
end

-- `celery purge` deletes the lists only. The jobs from before the present head went with them.
local function cancel_purged(model, level, head)
  local waiting, marks = key.waiting(model, level), key.marks(model, level)
  local length, count = call('LLEN', key.queue(model, level)), call('ZCARD', waiting)
  if count > length then
    local purged = length == 0 and count or head and call('ZRANK', waiting, head) or 0
    purged = math.min(purged, budget)
    for _, id in ipairs(purged > 0 and call('ZRANGE', waiting, 0, purged - 1) or {}) do
      local job = load_job(id)
      if job then interrupt(job, 'canceled', PURGED) else call('ZREM', waiting, id) end
      call('SREM', marks, id)
    end
    budget = budget - purged
  end
  if length == 0 then call('UNLINK', marks) end
end

-- A day of keys from a busy client would otherwise fill Redis and shut admission.
local function forget_idempotency_keys()
  local is_short = memory_in_use() > IDEMPOTENCY_MEMORY_CEILING
  local doomed_below = is_short and IDEMPOTENCY_TTL_S - IDEMPOTENCY_SURE_S or 0
  while budget > 0 do
    local oldest = call('LINDEX', key.idempotency_order, 0)
    if not oldest or call('TTL', key.idempotency(oldest)) >= doomed_below then return end
    call('LPOP', key.idempotency_order)
    call('DEL', key.idempotency(oldest))
    budget = budget - 1
  end
end

local function copy_tally(model)
  local newer = key.tally(model, 'newer')
  local has_copy = call('COPY', newer, key.tally(model, 'older'), 'REPLACE') == 1
  call('COPY', key.tally(model), newer, 'REPLACE')
  call('HSET', newer, 'at', now)
  if not has_copy then call('COPY', newer, key.tally(model, 'older')) end
end

tally_timings()
local is_copy_due = call('SET', key.tallies_copied, 1, 'NX', 'EX', COPY_TALLIES_EVERY_S)
for _, model in ipairs(call('HKEYS', key.models)) do
  if is_copy_due then copy_tally(model) end
  for level = HIGH, LOWEST do
    if call('EXISTS', key.waiting(model, level), key.marks(model, level)) > 0 then
      cancel_purged(model, level, drop_marked(model, level))
    end
  end
end

-- Its worker is about to register it again.
local function is_still_served(model)
  for _, info in ipairs(call('HVALS', key.replicas)) do
    if cjson.decode(info).models[model] then return true end
  end
end

for _, model in ipairs(call('SMEMBERS', key.removed)) do
  local is_gone = not is_still_served(model)
  if is_gone and select(2, drain(model, 'failed', removal_of(model))) then return 1 end
  if is_gone and call('EXISTS', key.running(model)) == 0 then
    call('SREM', key.removed, model)
    call('DEL', key.totals(model), key.bell(model), key.tally(model), key.tally(model, 'newer'),
      key.tally(model, 'older'))
    increments[key.totals(model)], increments[key.tally(model)] = nil, nil
  end
end
forget_idempotency_keys()
return budget == 0 and 1 or 0
