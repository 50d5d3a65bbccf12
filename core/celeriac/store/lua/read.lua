-- Looks jobs up, after canceling them or signing a listener up for their outcomes, if asked.
-- args: queries = [{id, cancel?, listener?, caller?, parent?}]
-- Returns per query nil, a result entry, or {record, packed {now, position, backlog}}.

local backlogs = {}

local function add_listener(job, listener)
  job.listeners = job.listeners or {}
  for _, known in ipairs(job.listeners) do
    if known == listener then return end
  end
  table.insert(job.listeners, listener)
  save_job(job)
end

local function read(query)
  local job = load_job(query.id)
  if job and query.caller and job.caller ~= query.caller then
    return false
  elseif job and is_overdue(job) then
    interrupt(job, 'expired', EXPIRED)
  elseif job and query.cancel then
    interrupt(job, 'canceled', CANCELED)
  elseif job then
    if query.listener then add_listener(job, query.listener) end
    local backlog = backlogs[job.model] or backlog_of(job.model)
    backlogs[job.model] = backlog
    local place = { now = now, position = position_of(job, backlog), backlog = backlog }
    job.steps = steps_of(job)
    return { cjson.encode(job), cmsgpack.pack(place) }
  end
  if job then backlogs[job.model] = nil end
  return call('GET', key.result(query.id))
    or query.parent and call('HGET', key.step_results(query.parent), query.id) or false
end

local found = {}
for i, query in ipairs(args.queries) do found[i] = read(query) end
return found
