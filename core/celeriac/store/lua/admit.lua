-- Checks each job against its model's limits and queues it.
-- args: tickets = [{job, message, deadline_s?, max_load?, is_tight?, max_queued?, idempotency?}]
-- Returns {now, verdicts = [{result, id?, position?}], backlogs = [[model, backlog]]}.

-- Results are written even past maxmemory, but admission stops early enough to leave them room.
-- Low priority stops earlier, so that a bulk backlog can't shut the others out.
local MEMORY_CEILING = { 0.6, 0.6, 0.45 }

local memory, memory_limit
local queues, backlogs, verdicts, rung = {}, {}, {}, {}

local function queue_of(model)
  if not queues[model] then
    local backlog, running = backlog_of(model), 0
    for _, batch in ipairs(backlog.batches) do running = running + batch.size end
    local bytes = call('HMGET', key.totals(model), HIGH, NORMAL, LOW)
    queues[model] = { backlog = backlog, running = running, bytes = bytes }
    table.insert(backlogs, { model, backlog })
  end
  return queues[model]
end

local function limit_in_the_way(ticket, queue, spec, ahead)
  local job = ticket.job
  local quota = ticket.max_queued
  if quota and tonumber(call('HGET', key.callers, job.caller) or 0) >= quota then return 'quota' end
  if ahead >= spec.max_jobs then return 'max_jobs' end
  if up_to(queue.bytes, job.level) + job.size > spec.max_bytes then return 'max_bytes' end
  if not memory then memory, memory_limit = memory_in_use() end
  if memory + job.size / memory_limit > MEMORY_CEILING[job.level] then return 'redis_memory' end

  local load = ahead + queue.running
  if ticket.max_load and load > 0 then
    if load > ticket.max_load then return 'deadline' end
    local tightest = call('ZRANGE', key.tolerances(job.model), 0, 0, 'WITHSCORES')[2]
    if tightest and load > tonumber(tightest) then return 'running_deadlines' end
  end
end

-- Gives the number of jobs ahead, and the limit if one refuses it a place.
local function take_place(ticket, spec)
  local job = ticket.job
  local queue = queue_of(job.model)
  local ahead = up_to(queue.backlog.queued, job.level)
  local limit = limit_in_the_way(ticket, queue, spec, ahead)
  if not limit then
    queue.backlog.queued[job.level] = queue.backlog.queued[job.level] + 1
    queue.bytes[job.level] = (queue.bytes[job.level] or 0) + job.size
    memory = memory + job.size / memory_limit
  end
  return ahead, limit
end

local function earlier_verdict(idempotency)
  local earlier = idempotency and call('GET', key.idempotency(idempotency.key))
  if not earlier then return end
  local digest, id = earlier:match('(%S+) (%S+)')
  return { result = digest == idempotency.request and 'replayed' or 'conflict', id = id }
end

local function step_verdict(job)
  if not job.parent then return end
  if call('EXISTS', key.job(job.parent)) == 0 then return { result = 'orphan' } end
  if call('HEXISTS', key.steps(job.parent), job.id) == 1 then
    return { result = 'replayed', id = job.id }
  end
end

local function enlist_step(ticket, spec)
  local job = ticket.job
  call('HSET', key.steps(job.parent), job.id, '')
  if spec.runtime == 'pipeline' then
    -- A replica may claim it out of turn, and then needs its message without searching the list.
    if not job.stored then call('SET', key.message(job.id), ticket.message) end
    job.nested, job.stored = true, true
  end
end

local function admit(ticket)
  local job = ticket.job
  local spec = spec_of(job.model)
  if not spec then return { result = 'unknown_model' } end
  -- A step's run was accepted, so it is never refused, and nobody is told its place.
  local ahead, limit
  if not job.parent then ahead, limit = take_place(ticket, spec) end
  count(job.model, 'admitted:' .. (limit or 'accepted'))
  if limit then return { result = limit, position = ahead } end

  job.created_at = now
  if job.parent then enlist_step(ticket, spec) end
  if ticket.deadline_s then job.deadline_at = now + ticket.deadline_s end
  if job.deadline_at then
    call('ZADD', key.deadlines, job.deadline_at, job.id)
    if ticket.is_tight then call('ZADD', key.tolerances(job.model), ticket.max_load, job.id) end
  end
  if ticket.idempotency then
    call('SET', key.idempotency(ticket.idempotency.key),
      ticket.idempotency.request .. ' ' .. job.id, 'EX', IDEMPOTENCY_TTL_S)
    call('RPUSH', key.idempotency_order, ticket.idempotency.key)
  end
  start_waiting(job, ticket.message, 'LPUSH')
  rung[job.model] = true
  return { result = 'accepted', position = ahead }
end

for i, ticket in ipairs(args.tickets) do
  verdicts[i] = earlier_verdict(ticket.idempotency) or step_verdict(ticket.job) or admit(ticket)
  -- The gateway wrote the message with a short life, in case this script never ran.
  if ticket.job.stored and call('PTTL', key.message(ticket.job.id)) > 0 then
    call(verdicts[i].result == 'accepted' and 'PERSIST' or 'DEL', key.message(ticket.job.id))
  end
end
for model in pairs(rung) do ring(model) end
return cmsgpack.pack({ now = now, verdicts = verdicts, backlogs = backlogs })
