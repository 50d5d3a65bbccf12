-- A job's one way to a final state. Python writes the result entry: see settlements.py.

-- A longer entry is announced by its id alone, to spare the listeners' output buffers.
local MAX_NOTIFY_BYTES = 16384
local EVENTS_TTL_S = 600
local MEMORY_LIMIT = 0.9
local MAX_OUTCOMES_WITHOUT_KEEPER = 10000
local NONE = {}
-- Like a log's entries it begins with a digit, so that only readers of events heed it.
local NEW_PROGRESS = '0%'

-- With an empty entry, the listeners read the job for themselves.
local function notify(id, entry, reply_to, listeners)
  if not (reply_to or listeners) then return end
  local line = id .. ' ' .. (#entry <= MAX_NOTIFY_BYTES and entry or '')
  if reply_to then write('PUBLISH', key.listener(reply_to), line) end
  if not listeners then return end
  for name in listeners:gmatch('%S+') do write('PUBLISH', key.listener(name), line) end
end

-- Whether large outputs must wait. They do only while something will free memory.
local function is_full()
  return not has_memory_for(0, MEMORY_LIMIT)
    and call('EXISTS', key.outcomes, key.archived, key.transient) > 0
end

-- The replica that holds a job, and its token.
local function holder_of(job)
  for replica in pairs(batches_of(job.model)) do
    local token = call('HGET', key.held(replica), job.id)
    if token then return replica, token end
  end
end

-- Adds a job to one of the lists that the replica gets with its next claim, if it has a lease.
local function tell_replica(replica, list, id)
  local epoch, ids = unpack(call('HMGET', key.lease(replica), 'epoch', list))
  if epoch then call('HSET', key.lease(replica), list, (ids or '') .. ' ' .. id) end
  return epoch
end

local function count_stopped(model, replica)
  local batches = batches_of(model, true)
  batches[replica][1] = batches[replica][1] - 1
  if batches[replica][1] == 0 then batches[replica] = nil end
end

-- A job that ends elsewhere counts as running until its replica is back from the model's call.
local function count_all_stopped(stopping, replica)
  for model in (stopping or ''):gmatch('%S+') do count_stopped(model, replica) end
end

-- Marks a stored job as one that has a log, so that the log expires when the job ends.
local function begin_log(job, payload)
  job.streamed = true
  call('SET', key.job(job.id), cmsgpack.pack(job) .. payload)
end

-- Ends the run's record of its steps. Those that are still live are left to expire at once.
local function close_steps(runs)
  flush()
  for _, id in ipairs(runs) do
    local steps = call('HGETALL', key.steps(id))
    if steps[1] then write('UNLINK', false, key.steps(id)) end
    for i = 1, #steps, 2 do
      if steps[i + 1] == '' then write('ZADD', key.expiring, '0', steps[i]) end
      write('UNLINK', false, key.step_result(steps[i]))
    end
  end
end

local function set_lifetimes(jobs)
  flush()
  for _, job in ipairs(jobs) do call('PEXPIRE', key.result(job.id), job.ttl_ms) end
  call('SET', key.transient, '1', 'PX', jobs[1].ttl_ms)
end

local function payload_of(id)
  local _, _, payload = split(call('GET', key.job(id)))
  return payload
end

local function store_entry(name, job, entry)
  memory.used = memory.used + #entry
  if not job.upload then return write('MSET', false, name, entry) end
  call('COPY', key.upload(job.upload), name, 'REPLACE')
  call('PERSIST', name)
end

local function post(outbox, job, entry)
  store_entry(key.outbox_entry(outbox, job.id), job, entry)
  write('ZADD', key.due(outbox), integer(now), job.id)
end

-- Models without history need no keeper, so with none their usage must not fill Redis.
local function keeps_usage()
  cache[key.keeper_seen] = cache[key.keeper_seen] or call('EXISTS', key.keeper_seen)
  if cache[key.keeper_seen] == 1 then return true end
  cache[key.outcomes] = (cache[key.outcomes] or call('LLEN', key.outcomes)) + 1
  return cache[key.outcomes] <= MAX_OUTCOMES_WITHOUT_KEEPER
end

local function log_outcome(job)
  local item = job.large_size and job.id .. ' ' .. job.large_size or job.id
  if job.ttl_ms then
    item = keeps_usage() and job.id .. ' 0 ' .. job.usage
  elseif job.usage then
    item = job.id .. ' ' .. (job.large_size or '') .. ' ' .. job.usage
  end
  if item then write('RPUSH', key.outcomes, item) end
end

-- `job` is a Settlement.
local function finish(job, entry, listeners)
  local id, result = job.id, key.result(job.id)
  store_entry(result, job, entry)
  if job.ttl_ms then table.insert(gathered(key.transient, set_lifetimes), job) end
  log_outcome(job)
  write('RPUSH', key.samples, job.sample)

  if not job.upload then
    call('PUBLISH', result, entry) -- As a stock worker does, for `AsyncResult.get`.
  elseif call('PUBSUB', 'NUMSUB', result)[2] > 0 then
    call('PUBLISH', result, call('GET', result))
  end
  notify(id, entry, job.reply_to, listeners)
  if listeners then write('HDEL', key.listeners, id) end

  if job.webhook then post('webhooks', job, entry) end
  if job.continues then
    post('continuations', job, entry)
    flush()
    call('APPEND', key.outbox_entry('continuations', id),
      '\n' .. (call('GET', key.payload(id)) or payload_of(id)))
  end
  if job.parent and call('EXISTS', key.steps(job.parent)) == 1 then
    write('HSET', key.steps(job.parent), id, job.outline)
    store_entry(key.step_result(id), job, entry)
  end
  if job.may_have_steps then table.insert(gathered('runs', close_steps), id) end
  if job.deadline_level or job.parent then write('ZREM', key.expiring, id) end
  if job.deadline_level then
    write('ZREM', key.slack(job.model, job.deadline_level), id)
    write('ZREM', key.tolerances(job.model), id)
  end
  if job.streamed then call('EXPIRE', key.events(id), EVENTS_TTL_S) end
  if job.has_progress then write('UNLINK', false, key.progress(id)) end

  if job.failed and not job.stored then write('MSET', false, key.payload(id), payload_of(id)) end
  if job.stored and not job.failed then write('UNLINK', false, key.payload(id)) end
  if job.upload then write('UNLINK', false, key.upload(job.upload)) end
  write('UNLINK', false, key.job(id))
end

-- Gives a job a new record, and a place at the front of its queue now or at `until_at`.
local function requeue(job, record)
  write('MSET', false, key.job(job.id), record .. payload_of(job.id))
  write('UNLINK', false, key.progress(job.id))
  if job.until_at then return write('ZADD', key.deferred, job.until_at, job.id) end
  put_in_front(cmsgpack.unpack(record))
  flush() -- The same call may go on to claim it.
end

local function tokens_and_listeners(replica, jobs)
  local ids = {}
  for i, job in ipairs(jobs) do ids[i] = job.id end
  local are_any_polled = call('EXISTS', key.listeners) == 1
  return get_all(ids, key.held(replica)), are_any_polled and get_all(ids, key.listeners) or NONE
end

-- How many of these entries an earlier try of the call has appended. Entries from number 0 on
-- replace the log of another claim, whose first entry differs.
local function known_entries(log)
  local name = key.events(log.id)
  if log.offset == 0 and call('LINDEX', name, '0') ~= log.events[1] then call('UNLINK', name) end
  return call('LLEN', name) - log.offset
end

-- Appends to jobs' logs, and publishes each new entry with its number. Gives the jobs that the
-- replica no longer holds, or whose logs have lost their ends.
local function append_events(replica, logs)
  local lost, tokens, listeners = {}, tokens_and_listeners(replica, logs)
  for i, log in ipairs(logs) do
    local known = tokens[i] == log.token and known_entries(log)
    if known and known >= 0 then
      if log.offset == 0 then
        local job, _, payload = split(call('GET', key.job(log.id)))
        if not job.streamed then begin_log(job, payload) end
      end
      for n = known + 1, #log.events do
        call('RPUSH', key.events(log.id), log.events[n])
        local numbered = integer(log.offset + n - 1) .. ' ' .. log.events[n]
        notify(log.id, numbered, log.reply_to, listeners[i])
      end
    else
      table.insert(lost, log.id)
    end
  end
  flush()
  return lost
end

-- Readers of a job's events are told to read it again.
local function set_progress(replica, reports)
  local tokens, listeners = tokens_and_listeners(replica, reports)
  for i, report in ipairs(reports) do
    if tokens[i] == report.token then
      call('SET', key.progress(report.id), report.progress)
      notify(report.id, NEW_PROGRESS, report.reply_to, listeners[i])
    end
  end
end

-- Applies what a replica has done under its lease. A job whose token differs has ended or has been
-- claimed again, and its late outcome is dropped. Gives nil if the outcomes must be sent again.
local function settle(replica, jobs, logs, are_large)
  local last = jobs[#jobs]
  if are_large and is_full() then return end
  if last and last.upload and call('EXISTS', key.upload(last.upload)) == 0 then return end
  local lost = logs and append_events(replica, logs) or NONE
  if args.reports then set_progress(replica, args.reports) end
  if not last then return lost end
  local tokens, listeners = tokens_and_listeners(replica, jobs)
  for i, job in ipairs(jobs) do
    if tokens[i] == job.token then
      write('HDEL', key.held(replica), job.id)
      count_stopped(job.model, replica)
      if job.sample then finish(job, blobs[i + 1], listeners[i]) else requeue(job, blobs[i + 1]) end
    elseif job.upload then
      write('UNLINK', false, key.upload(job.upload))
    end
  end
  if args.busy then write('RPUSH', key.samples, args.busy) end
  return lost
end
