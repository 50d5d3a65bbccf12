-- Whether a new job may join its queue, and what is stored with it.

-- Admission stops early enough to leave room for results. Low priority stops earlier, so that a
-- bulk backlog can't shut the others out.
local MEMORY_CEILING = { 0.6, 0.6, 0.45 }

local function is_registered(model)
  if cache[key.specs] ~= model and call('HEXISTS', key.specs, model) == 0 then return false end
  cache[key.specs] = model
  return true
end

local function running_jobs(model)
  local count = 0
  for _, batch in pairs(batches_of(model)) do count = count + batch[1] end
  return count
end

local function limit_in_the_way(job, request, position)
  if request.max_queued then
    local added = gathered(key.callers, save_quotas)[job.caller] or 0
    local queued = added + (call('HGET', key.callers, job.caller) or 0)
    if queued >= request.max_queued then return 'quota' end
  end
  local totals, bytes = totals_of(job.model), job.size
  for level = HIGH, job.level do bytes = bytes + totals[level] end
  local waiting = depth_above(job.model, job.level == LOW and LOWEST + 1 or job.level + 1)
  if waiting >= request.max_jobs then return 'max_jobs' end
  if bytes > request.max_bytes then return 'max_bytes' end
  local is_elsewhere = job.stored or job.input_file
  if not has_memory_for(is_elsewhere and 0 or job.size, MEMORY_CEILING[job.level]) then
    return 'redis_memory'
  end

  local load = request.max_load and position + running_jobs(job.model) or 0
  if load == 0 then return end
  if load > request.max_load then return 'deadline' end
  flush()
  if load > (tag_at(key.tolerances(job.model), '0') or load) then return 'running_deadlines' end
end

-- The result for a request that has been made before, or whose run has ended.
local function earlier_result(job, request)
  if request.idempotency_key then
    local earlier = call('GET', key.idempotency(request.idempotency_key))
    if not earlier then return end
    local digest, id = earlier:match('(%S+) (%S+)')
    return { result = digest == request.digest and 'replayed' or 'conflict', id = id }
  elseif job.in_batch then
    if call('EXISTS', key.job(job.id), key.result(job.id)) > 0 then
      return { result = 'replayed', id = job.id }
    end
  elseif job.parent then
    if call('EXISTS', key.job(job.parent)) == 0 then return { result = 'orphan' } end
    if call('HEXISTS', key.steps(job.parent), job.id) == 1 then
      return { result = 'replayed', id = job.id }
    end
  end
end

local function store(job, request, blob)
  write('MSET', false, key.job(job.id), blob)
  memory.used = memory.used + #blob
  if request.upload then
    call('RENAME', key.upload(request.upload), key.payload(job.id))
    call('PERSIST', key.payload(job.id))
  end
  if request.idempotency_key then
    call('SET', key.idempotency(request.idempotency_key), request.digest .. ' ' .. job.id,
      'EX', integer(IDEMPOTENCY_TTL_S))
    write('RPUSH', key.idempotency_order, request.idempotency_key)
  end
  if job.parent then call('HSET', key.steps(job.parent), job.id, '') end
  if job.deadline_at then write('ZADD', key.expiring, job.deadline_at, job.id) end
  if request.is_tight then write('ZADD', key.tolerances(job.model), request.max_load, job.id) end
end
