-- A model's queue, and a job's moves between waiting and running.

local function load_job(id)
  local record = call('GET', key.job(id))
  return record and cjson.decode(record)
end

local function save_job(job)
  call('SET', key.job(job.id), cjson.encode(job))
end

-- The job id in a message, or nil. Never raises: a script that stops after a pop loses messages.
local function id_of(message)
  local id = message:match('^{"headers":{"id":"([%x-]+)"')
  if id then return id end
  local readable, stock_id = pcall(function() return cjson.decode(message).headers.id end)
  if readable and type(stock_id) == 'string' then
    return #stock_id <= 128 and stock_id:match('^[!-~]+$') or nil
  end
end

local function set_aside(message)
  call('LPUSH', key.malformed, message:sub(1, 65536))
  call('LTRIM', key.malformed, 0, 99)
end

local function has_messages(model)
  return call('EXISTS', key.queue(model, HIGH), key.queue(model, NORMAL), key.queue(model, LOW),
    key.queue(model, LOWEST)) > 0
end

local function ring(model)
  if call('EXISTS', key.bell(model)) == 0 then call('LPUSH', key.bell(model), 1) end
end

-- Counted from the list itself, because stock producers and `celery purge` pass our counters by.
local function depth(model, level)
  local length = call('LLEN', key.queue(model, level))
  return length == 0 and 0 or math.max(0, length - call('SCARD', key.marks(model, level)))
end

local function backlog_of(model)
  local backlog = {
    queued = { depth(model, HIGH), depth(model, NORMAL), depth(model, LOW) + depth(model, LOWEST) },
    batches = {},
  }
  local running = call('HGETALL', key.running(model))
  for i = 1, #running, 2 do
    local age = now - call('HGET', key.claimed_at(model), running[i])
    table.insert(backlog.batches, { size = tonumber(running[i + 1]), age_s = age })
  end
  return backlog
end

-- The sum of per-priority figures over this priority and the higher ones.
local function up_to(figures, level)
  local sum = 0
  for i = HIGH, math.min(level, LOW) do sum = sum + (figures[i] or 0) end
  return sum
end

local function position_of(job, backlog)
  local waiting = key.waiting(job.model, job.level)
  local rank = call('ZRANK', waiting, job.id)
  if not rank then return 0 end
  local behind = call('ZCARD', waiting) - rank - 1
  return math.max(0, up_to(backlog.queued, job.level) - behind - 1)
end

local function add_to_quota(job, change)
  if job.caller and not job.parent and call('HINCRBY', key.callers, job.caller, change) <= 0 then
    call('HDEL', key.callers, job.caller)
  end
end

local function start_waiting(job, message, push)
  job.status = 'queued'
  call(push, key.queue(job.model, job.level), message)
  call('ZADD', key.waiting(job.model, job.level), job.created_at, job.id)
  add(increments_of(key.totals(job.model)), LEVEL[job.level], job.size)
  add_to_quota(job, 1)
  if job.nested then call('ZADD', key.nested(job.model), 0 - job.depth, job.id) end
  save_job(job)
end

-- True if the job was waiting in a list, as a job in a countdown is not.
local function stop_waiting(job)
  if call('ZREM', key.waiting(job.model, job.level), job.id) == 0 then return false end
  add(increments_of(key.totals(job.model)), LEVEL[job.level], -job.size)
  add_to_quota(job, -1)
  if job.nested then call('ZREM', key.nested(job.model), job.id) end
  return true
end

local function count_busy_time(model, replica)
  local since = call('HGET', key.claimed_at(model), replica)
  if since then count(model, 'busy_us', math.max(0, now - since) * 1e6) end
end

-- The caller adds the whole batch to the model's running count.
local function start_running(job, message, replica)
  call('HSET', key.held(replica), job.id, message)
  job.status, job.replica, job.started_at = 'running', replica, now
  job.attempts = (job.attempts or 0) + 1
end

local function stop_running(job)
  call('HDEL', key.held(job.replica), job.id)
  if call('HINCRBY', key.running(job.model), job.replica, '-1') <= 0 then
    count_busy_time(job.model, job.replica)
    call('HDEL', key.running(job.model), job.replica)
    call('HDEL', key.claimed_at(job.model), job.replica)
  end
  job.replica = nil
end
