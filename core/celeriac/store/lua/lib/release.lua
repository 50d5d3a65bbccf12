-- Taking jobs back from a replica, with their outcomes or without.

-- A crash may be bad luck, so a job gets three. A job that hangs alone would hang again.
local MAX_STRIKES = { model_crashed = 3, model_timeout = 1 }
-- A pipeline's replica can usually name the run that killed it, and the others are too many to
-- try one by one. They are tried so only after this many attempts.
local PIPELINE_PATIENCE = 4
local MAX_ATTEMPTS = 25

local function settle(replica, outcome)
  local job = load_job(outcome.id)
  -- The job has ended, or its lease ran out and it is someone else's: this result is late.
  if not job or job.replica ~= replica then return end
  if outcome.status == 'deferred' then
    stop_running(job)
    job.status, job.started_at, job.attempts = 'queued', nil, job.attempts - 1
    save_job(job)
    call('ZADD', key.countdowns, outcome.until_at, job.id)
  elseif is_overdue(job) then
    finish(job, { status = 'expired', error = EXPIRED })
  else
    job.batch_size = outcome.batch_size or job.batch_size
    job.model_version, job.warnings = outcome.model_version, outcome.warnings
    job.usage = outcome.usage
    finish(job, outcome)
  end
end

-- Whether a job whose process died has run out of chances.
local function accuse(job, blame, is_culprit)
  job.suspect = not may_have_steps(job) or job.attempts >= PIPELINE_PATIENCE or nil
  if is_culprit then job.strikes = (job.strikes or 0) + 1 end
  return is_culprit and job.strikes >= MAX_STRIKES[blame.code] or job.attempts >= MAX_ATTEMPTS
end

-- Puts a replica's jobs back at the front, except those in the set `keep`. With `blame` (an
-- error) they will be claimed alone. A strike goes to the `culprit`, whose call alone was running,
-- or to a job that was alone when its process crashed.
-- Returns the records of the jobs that failed.
local function hand_back(replica, keep, blame, culprit)
  local held, ids, messages, failed = call('HGETALL', key.held(replica)), {}, {}, {}
  for i = 1, #held, 2 do
    if not keep[held[i]] then table.insert(ids, held[i]) end
    messages[held[i]] = held[i + 1]
  end
  table.sort(ids, function(a, b) return a > b end)

  for _, id in ipairs(ids) do
    local job = load_job(id) -- A run that failed just now has taken its steps with it.
    local crashed_alone = job and blame and blame.code == 'model_crashed'
      and #ids == 1 and job.batch_size == 1
    if job and blame and accuse(job, blame, crashed_alone or id == culprit) then
      finish(job, { status = 'failed', error = blame })
      table.insert(failed, cjson.encode(job))
    elseif job then
      stop_running(job)
      job.started_at, job.batch_size = nil, nil
      start_waiting(job, messages[id], 'RPUSH')
      ring(job.model)
    end
  end
  return failed
end

local function release(replica, blame, culprit)
  local failed = hand_back(replica, {}, blame, culprit)
  local info = blame and call('HGET', key.replicas, replica)
  for model in pairs(info and cjson.decode(info).models or {}) do count(model, 'restarts') end
  call('ZREM', key.leases, replica)
  call('HDEL', key.replicas, replica)
  call('DEL', key.dropped(replica))
  call('PUBLISH', key.fleet_changed, '')
  return failed
end
