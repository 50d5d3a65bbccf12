-- A model's queue: its totals, its order, and a job's way in and out of it.

-- Stands for one of our jobs in kombu's list, so that Flower counts it and `celery purge` drops it.
local PLACEHOLDER = '-'

-- Gives a job's record as a table and as it is stored, and its payload.
local function split(blob)
  local length, job = cmsgpack.unpack_one(blob)
  return job, blob:sub(1, length), length < 0 and '' or blob:sub(length + 1)
end

local function save_packed(value, name) write('MSET', false, name, cmsgpack.pack(value)) end

local function packed_state(name, is_changed)
  if not cache[name] then
    local stored = call('GET', name)
    cache[name] = stored and cmsgpack.unpack(stored) or {}
  end
  if is_changed then finalizers[name] = save_packed end
  return cache[name]
end

-- By level the bytes that wait and, from TAIL on, the latest start tag. Then the jobs ever
-- accepted, the claims for which priorities competed, and 1 while the model is paused. Queueing
-- and claiming read the totals anyway, so that check costs them no command.
local TAIL, ACCEPTED, TURN, PAUSED = 4, 9, 10, 11
local function totals_of(model, is_changed)
  local totals = packed_state(key.totals(model), is_changed)
  for i = #totals + 1, PAUSED do totals[i] = 0 end
  return totals
end

local function is_paused(model) return totals_of(model)[PAUSED] == 1 end

-- Replica -> {the jobs that it holds, when it last claimed}.
local function batches_of(model, is_changed) return packed_state(key.batches(model), is_changed) end

-- Counted from kombu's list, because stock clients and `celery purge` pass our counters by.
local function depth(model, level)
  local list = key.list(model, level)
  cache[list] = cache[list] or call('LLEN', list)
  return cache[list]
end

local function depth_above(model, level)
  local sum = 0
  for higher = HIGH, level - 1 do sum = sum + depth(model, higher) end
  return sum
end

local function backlog_of(model)
  local batches = {}
  for _, batch in pairs(batches_of(model)) do
    table.insert(batches, { size = batch[1], age_s = now - batch[2] })
  end
  local low = depth(model, LOW) + depth(model, LOWEST)
  return { queued = { depth(model, HIGH), depth(model, NORMAL), low }, batches = batches }
end

local function filled_lists(model)
  return call('EXISTS', key.list(model, HIGH), key.list(model, NORMAL), key.list(model, LOW),
    key.list(model, LOWEST))
end

local function wake_replica(model)
  if is_paused(model) or call('EXISTS', key.wakeup(model)) == 1 then return end
  call('LPUSH', key.wakeup(model), '1')
end

-- The first ('0') or last ('-1') start tag in an order, or nil if no job waits there.
local function tag_at(order, index)
  return tonumber(call('ZRANGE', order, index, index, 'WITHSCORES')[2])
end

-- `celery purge` deletes only the lists. Sets the jobs that they stood for aside, to be canceled.
local function notice_purge(model, level)
  local order, purged = key.order(model, level), key.purged(model)
  local waiting = call('ZCARD', order)
  if waiting == 0 or waiting <= depth(model, level) then return waiting end
  if call('RENAMENX', order, purged) == 0 then
    call('ZUNIONSTORE', purged, 2, purged, order)
    call('UNLINK', order)
  end
  call('LREM', key.list(model, level), 0, PLACEHOLDER)
  cache[key.list(model, level)] = nil
  return 0
end

local function save_quotas(changes, name)
  for caller, change in pairs(changes) do
    if call('HINCRBY', name, caller, integer(change)) <= 0 then call('HDEL', name, caller) end
  end
end

local function count_waiting(job, change)
  local totals = totals_of(job.model, true)
  totals[job.level] = totals[job.level] + change * job.size
  if job.caller and not job.parent then
    local changes = gathered(key.callers, save_quotas)
    changes[job.caller] = (changes[job.caller] or 0) + change
  end
end

-- The caller adds the job's placeholder, unless the job is about to be claimed.
local function start_waiting(job, tag)
  tag = integer(tag)
  write('ZADD', key.order(job.model, job.level), tag, job.id)
  if job.caller then write('ZADD', key.own_order(job), tag, job.id) end
  if job.nested then write('ZADD', key.nested(job.model), integer(-job.depth), job.id) end
  count_waiting(job, 1)
end

-- For a job that has been taken out of its model's order.
local function stop_waiting(job)
  if job.caller then write('ZREM', key.own_order(job), job.id) end
  if job.nested then write('ZREM', key.nested(job.model), job.id) end
  count_waiting(job, -1)
end

local function front_tag(job)
  local order = key.order(job.model, job.level)
  local head = cache[order] or tag_at(order, '0')
  if not head then
    call('UNLINK', key.shares(job.model, job.level))
    totals_of(job.model, true)[TAIL + job.level] = 0
  end
  cache[order] = (head or 1) - 1
  return cache[order]
end

local function put_in_front(job)
  start_waiting(job, front_tag(job))
  write('RPUSH', key.list(job.model, job.level), PLACEHOLDER)
  wake_replica(job.model)
end

local function remove_placeholders(counts)
  for list, count in pairs(counts) do call('LREM', list, count, PLACEHOLDER) end
end

-- Takes a job out of the middle of its queue. Gives its start tag, or nil if it was purged.
local function take_out(job)
  local order, list = key.order(job.model, job.level), key.list(job.model, job.level)
  local tag = call('ZSCORE', order, job.id)
  call('ZREM', tag and order or key.purged(job.model), job.id)
  local counts = gathered('placeholders', remove_placeholders)
  counts[list] = tag and (counts[list] or 0) + 1 or counts[list]
  stop_waiting(job)
  return tonumber(tag)
end

-- The task id in a Celery message, or nil. Never raises: a script that stops after a pop loses it.
local function id_of(message)
  local is_json, id = pcall(function() return cjson.decode(message).headers.id end)
  return is_json and type(id) == 'string' and #id <= 128 and id:match('^[!-~]+$') or nil
end

-- Makes a job of a stock client's message, or gives nil if there is nothing to run.
local function adopt(message, model, level)
  local id = id_of(message)
  if not id then
    call('LPUSH', key.malformed, message:sub(1, 65536))
    call('LTRIM', key.malformed, 0, 99)
    return
  end
  -- A chain that was continued twice sends a second copy.
  if call('EXISTS', key.job(id)) == 1 then return end
  if (call('GET', key.result(id)) or ''):find(',"celeriac":{', 1, true) then return end
  local job = {
    id = id, model = model, level = level, size = #message, created_at = now, stock = true,
    revoked = call('DEL', key.revoked(id)) == 1 or nil,
  }
  call('SET', key.job(id), cmsgpack.pack(job) .. message)
  return job
end
