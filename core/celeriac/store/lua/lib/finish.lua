-- A job's one way to a final state.

local CELERY_STATE = {
  succeeded = 'SUCCESS', failed = 'FAILURE', canceled = 'REVOKED', expired = 'REVOKED',
}
local CANCELED = { code = 'canceled', message = 'The job was canceled.' }
local EXPIRED = { code = 'expired', message = 'The deadline passed before the job was done.' }
local ABANDONED = { code = 'canceled', message = 'The run that this step belongs to has ended.' }

local function removal_of(model)
  return { code = 'unknown_model', message = 'The model ' .. model .. ' was removed.' }
end

local function leap_day(year)
  return (year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)) and 1 or 0
end

local function iso_time(seconds)
  local days, year, month = math.floor(seconds / 86400), 1970, 1
  while days >= 365 + leap_day(year) do days, year = days - 365 - leap_day(year), year + 1 end
  local lengths = { 31, 28 + leap_day(year), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 }
  while days >= lengths[month] do days, month = days - lengths[month], month + 1 end
  return string.format('%d-%02d-%02dT%02d:%02d:%02d', year, month, days + 1,
    math.floor(seconds / 3600) % 24, math.floor(seconds / 60) % 60, seconds % 60)
end

local known_second, known_time
local function iso_now()
  if clock[1] ~= known_second then known_second, known_time = clock[1], iso_time(clock[1] + 0) end
  return known_time .. '.' .. ('00000' .. clock[2]):sub(-6) .. '+00:00'
end

local function celery_exception(status, error)
  if status == 'failed' then
    return cjson.encode({
      exc_module = 'celeriac', exc_type = 'JobFailed', exc_message = { error.code, error.message },
    })
  end
  return cjson.encode({
    exc_module = 'celery.exceptions', exc_type = 'TaskRevokedError', exc_message = { status },
  })
end

local function celery_entry(id, status, result, job)
  return '{"status":"' .. CELERY_STATE[status] .. '","result":' .. result
    .. ',"traceback":null,"children":[],"date_done":"' .. iso_now()
    .. '","task_id":' .. cjson.encode(id)
    .. (job and ',"celeriac":' .. cjson.encode(job) or '') .. '}'
end

local function post(outbox, id, letter)
  call('HSET', key.letters(outbox), id, letter)
  call('ZADD', key.due(outbox), now, id)
end

local function is_overdue(job)
  return job.deadline_at and job.deadline_at <= now
end

local interrupt

local function abandon(step)
  if is_overdue(step) then return interrupt(step, 'expired', EXPIRED) end
  interrupt(step, 'canceled', ABANDONED)
end

-- `outcome` has `status`, and `output` (JSON text) or `error`. `message` is the job's message
-- when the caller has just taken it off a list.
local function finish(job, outcome, message)
  local id, status = job.id, outcome.status
  if job.status == 'running' then
    if status == 'failed' then message = call('HGET', key.held(job.replica), id) end
    stop_running(job)
  elseif not stop_waiting(job) then
    call('ZREM', key.countdowns, id)
  elseif not message then
    call('SADD', key.marks(job.model, job.level), id)
  end
  if job.deadline_at then
    call('ZREM', key.deadlines, id)
    call('ZREM', key.tolerances(job.model), id)
  end

  job.steps = steps_of(job, abandon)
  if job.steps then call('UNLINK', key.steps(id), key.step_results(id)) end

  local listeners = job.listeners or {}
  job.status, job.error, job.finished_at, job.listeners = status, outcome.error, now, nil
  local entry = celery_entry(id, status, outcome.output or celery_exception(status, job.error), job)
  local spec = spec_of(job.model)
  if status == 'succeeded' and spec and not spec.history then
    call('SET', key.result(id), entry, 'PX', math.ceil(spec.result_ttl_s * 1000))
  else
    call('SET', key.result(id), entry)
    call('RPUSH', key.outcomes, id)
  end
  call('DEL', key.job(id))
  call('PUBLISH', key.result(id), entry)
  for _, listener in ipairs(listeners) do wake(listener, id, entry) end
  count_outcome(job)

  if job.parent then keep_step(job, entry) end
  if job.webhook then post('webhooks', id, entry) end
  if job.stock and not outcome.ends_canvas then
    post('continuations', id, entry .. '\n' .. (call('GET', key.message(id)) or ''))
  end
  if job.stored then
    if status ~= 'failed' then call('DEL', key.message(id)) end
  elseif status == 'failed' and message then
    call('SET', key.message(id), message)
  end
end

-- Ends a job behind the back of the replica that may be running it.
function interrupt(job, status, error)
  if job.replica then call('RPUSH', key.dropped(job.replica), job.id) end
  finish(job, { status = status, error = error })
end

-- The live job of a message just taken off a list, or nil if there is nothing to run.
local function job_of(message, model, level, is_taken)
  local id = id_of(message)
  if not id then return set_aside(message) end
  if is_taken[id] then return end
  local job = load_job(id)
  if job and not (job.nested and call('SISMEMBER', key.marks(model, level), id) == 1) then
    -- Anything else is a second copy, as a chain that was continued twice sends.
    local expected = job.model == model and job.level == level and job.status == 'queued'
    return expected and job or nil
  end
  if call('SREM', key.marks(model, level), id) == 1 then return end
  if (call('GET', key.result(id)) or ''):find(',"celeriac":{', 1, true) then return end

  job = {
    id = id, model = model, level = level, status = 'queued', created_at = now, size = #message,
    stock = true, stored = true,
  }
  call('SET', key.message(id), message)
  if call('DEL', key.revoked(id)) == 0 then return job end
  finish(job, { status = 'canceled', error = CANCELED }, message)
end

-- Ends up to a chunk of a model's waiting jobs. Returns how many, and whether more are left.
local function drain(model, status, error)
  local ended, budget = 0, CHUNK
  for level = HIGH, LOWEST do
    for _, message in ipairs(budget > 0 and call('RPOP', key.queue(model, level), budget) or {}) do
      budget = budget - 1
      local job = job_of(message, model, level, {})
      if job then
        finish(job, { status = status, error = error }, message)
        ended = ended + 1
      end
    end
  end
  return ended, has_messages(model)
end
