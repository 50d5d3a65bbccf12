-- Brings format 1 up to format 2, a chunk at a time. Any number of processes may call it at once.
-- Returns {the format that Redis holds, whether more is left to do}.
--
-- In format 1 a record was JSON, a list held each job's whole Celery message, and so did the `held`
-- hash of a replica. Those messages become payloads as they are.

local UPGRADING = 'celeriac:upgrading' -- set: the models whose jobs are still in format 1
local OLD = 'celeriac:'
local USUAL_CHARGE = 2000
local budget = CHUNK

local function rename(from, to)
  if call('EXISTS', from) == 1 then call('RENAME', from, to) end
end

local function each_field(hash, visit)
  local flat = call('HGETALL', hash)
  for i = 1, #flat, 2 do visit(flat[i], flat[i + 1]) end
  call('UNLINK', hash)
end

-- Gives the job in its new form, or nil if it has no record in the old one.
local function convert(id, message)
  local stored = call('GET', key.job(id))
  if not stored or stored:sub(1, 1) ~= '{' then return end
  local job = cjson.decode(stored)
  job.status, job.started_at, job.batch_size, job.replica, job.listeners = nil, nil, nil, nil, nil
  call('SET', key.job(id), cmsgpack.pack(job) .. (job.stored and '' or message))
  each_field(OLD .. 'step_results:' .. id, function(step, entry)
    call('SET', key.step_result(step), entry)
  end)
  return job
end

local function queue_again(job)
  lane_of(job.model, job.level)
  join_queue(job, tail_of(job) + USUAL_CHARGE, USUAL_CHARGE, 0)
end

local function old_list(model, level) return UPGRADING .. ':' .. model .. LEVEL[level] end

local function begin()
  rename(OLD .. 'models', key.specs)
  rename(OLD .. 'deadlines', key.expiring)
  rename(OLD .. 'countdowns', key.deferred)
  local models = call('SMEMBERS', key.removed)
  for _, model in ipairs(call('HKEYS', key.specs)) do table.insert(models, model) end
  for _, model in ipairs(models) do
    call('SADD', UPGRADING, model)
    for level = HIGH, LOWEST do rename(key.list(model, level), old_list(model, level)) end
    for _, name in ipairs({ 'totals:', 'running:', 'claimed_at:', 'bell:' }) do
      call('DEL', OLD .. name .. model)
    end
  end
  for _, packed in ipairs(call('LRANGE', OLD .. 'timings', 0, -1)) do
    local model, queue_s, run_s, batch_size = cmsgpack.unpack(packed)
    call('RPUSH', key.samples,
      string.format('%s succeeded %d %d %d', model, queue_s * 1e6, run_s * 1e6, batch_size))
  end
  call('DEL', OLD .. 'timings', key.callers, key.replicas)

  for _, replica in ipairs(call('ZRANGE', OLD .. 'leases', 0, -1)) do
    each_field(key.held(replica), function(id, message) queue_again(convert(id, message)) end)
    call('DEL', OLD .. 'dropped:' .. replica)
  end
  for _, id in ipairs(call('ZRANGE', key.deferred, 0, -1)) do convert(id, '') end
  for _, outbox in ipairs({ 'webhooks', 'continuations' }) do
    each_field(OLD .. outbox .. ':letters', function(id, entry)
      call('SET', key.outbox_entry(outbox, id), entry)
    end)
  end
  -- Every script of format 1 that could admit, claim or renew now fails on these keys' type.
  call('MSET', OLD .. 'models', 'format 2', OLD .. 'leases', 'format 2', key.format, '2')
end

-- Says whether the level is done.
local function convert_level(model, level)
  local tombstones = OLD .. 'marks:' .. model .. LEVEL[level]
  local waiting = OLD .. 'waiting:' .. model .. LEVEL[level]
  for _, message in ipairs(call('RPOP', old_list(model, level), budget) or {}) do
    local id = id_of(message)
    if not id or call('SREM', tombstones, id) == 0 then
      local job = id and convert(id, message) or adopt(message, model, level)
      if job then
        queue_again(job)
        call('ZREM', waiting, id)
      end
    end
    budget = budget - 1
  end
  if budget == 0 then return false end
  -- These had lost their messages to a purge.
  for _, id in ipairs(call('ZRANGE', waiting, 0, -1)) do
    count_waiting(convert(id, ''), 1)
    call('ZADD', key.purged(model), 0, id)
  end
  call('UNLINK', tombstones, waiting)
  return true
end

-- Roles of format 1 did not write the version again into a Redis that was emptied under them.
local is_unmarked = call('TYPE', OLD .. 'models').ok == 'hash'
local format = tonumber(call('GET', key.format)) or is_unmarked and 1
if not format then call('SET', key.format, '2') elseif format == 1 then begin() end
if format and format > 2 then return { format, 0 } end

local model = call('SRANDMEMBER', UPGRADING)
if not model then return { 2, 0 } end
for level = HIGH, LOWEST do
  if not convert_level(model, level) then return { 2, 1 } end
end
call('SREM', UPGRADING, model)
return { 2, 1 }
