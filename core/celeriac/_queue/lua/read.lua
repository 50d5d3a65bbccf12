-- Looks jobs up, and signs a listener up for what becomes of those that are live, if asked.
-- args: queries = [{id, listener?, is_step?, wants_log?}], max_bytes
-- Returns per query nil; a result entry, or {its key} if that would pass max_bytes; or for a live
--   job {record, token, packed {position, backlog}, [step, outline, ...], progress}.

local bytes_left = args.max_bytes

local function position_of(job)
  local order = key.order(job.model, job.level)
  local rank = call('ZRANK', order, job.id)
  if not rank then return end
  local stock = math.max(0, depth(job.model, job.level) - call('ZCARD', order))
  return depth_above(job.model, job.level) + stock + rank
end

local function listen(id, listener)
  local known = call('HGET', key.listeners, id) or ''
  if not known:find(listener, 1, true) then
    call('HSET', key.listeners, id, known .. ' ' .. listener)
  end
end

-- A replica that runs the job already hears of it with its next claim.
local function add_reader(job, payload, replica)
  begin_log(job, payload)
  if replica then tell_replica(replica, 'streamed', job.id) end
end

local function entry_at(name)
  local length = call('STRLEN', name)
  if length > bytes_left then return { name } end
  bytes_left = bytes_left - length
  return length > 0 and call('GET', name)
end

local function read(query)
  local blob = call('GET', key.job(query.id))
  if not blob then
    return entry_at(key.result(query.id)) or query.is_step and entry_at(key.step_result(query.id))
  end
  local job, record, payload = split(blob)
  if query.wants_log and not job.streamed then add_reader(job, payload, holder_of(job)) end
  if query.listener and query.listener ~= job.reply_to then listen(job.id, query.listener) end
  local position = position_of(job)
  local token = not position and select(2, holder_of(job))
  local place = { position = position or 0, backlog = backlog_of(job.model) }
  local steps = call('HGETALL', key.steps(job.id))
  local progress = token and call('GET', key.progress(job.id))
  return { record, token or false, cmsgpack.pack(place), steps, progress or false }
end

local found = {}
for i, query in ipairs(args.queries) do found[i] = read(query) or false end
return found
