-- A replica's round trip: settles the jobs that it has finished, then claims more.
-- args: replica, outcomes = [{id, status, output?, error?, ...}], model, room, overdraft, holding
-- Returns {now, whether messages are left, dropped ids, [record, message, ...]}.

-- Of every TURNS jobs, one is taken from the lowest priority that waits and one from normal.
local TURNS = 20
local STRICT = { HIGH, NORMAL, LOW, LOWEST }
local ORDER_AT_TURN = { [9] = { NORMAL, HIGH, LOW, LOWEST }, [19] = { LOW, LOWEST, NORMAL, HIGH } }

local lists, level_of = {}, {}
for level = HIGH, LOWEST do
  lists[level] = key.queue(args.model, level)
  level_of[lists[level]] = level
end

local function pop(order)
  local popped = call('LMPOP', '4', lists[order[1]], lists[order[2]], lists[order[3]],
    lists[order[4]], 'RIGHT')
  if popped then return popped[2][1], level_of[popped[1]] end
end

-- Records are saved once the batch's size is known, so they don't yet show what was just taken.
local is_taken = {}
local function take(claimed, job, message)
  is_taken[job.id] = true
  stop_waiting(job)
  start_running(job, message, args.replica)
  table.insert(claimed, { job, message })
end

-- Runs that wait for other runs may fill every replica. The deepest of those others go out of turn.
local function claim_nested(claimed)
  for _, id in ipairs(call('ZRANGE', key.nested(args.model), 0, args.overdraft - 1)) do
    local job = load_job(id)
    call('SADD', key.marks(job.model, job.level), id)
    take(claimed, job, call('GET', key.message(id)))
  end
end

-- Gives the jobs with their messages, and whether it emptied the lists. Turns are counted only
-- while priorities compete.
local function claim(has_rivals)
  local claimed, is_drained = {}, false
  local turn = has_rivals and tonumber(call('HGET', key.totals(args.model), 'turn')) or 0
  for _ = 1, args.room > 0 and args.room + CHUNK or 0 do
    local message, level = pop(ORDER_AT_TURN[(turn + #claimed) % TURNS] or STRICT)
    is_drained = not message
    if is_drained then break end
    local job = job_of(message, args.model, level, is_taken)
    if job and is_overdue(job) then
      finish(job, { status = 'expired', error = EXPIRED }, message)
    elseif job and job.suspect and args.holding + #claimed > 0 then
      call('RPUSH', lists[level], message)
      break
    elseif job then
      take(claimed, job, message)
      if job.suspect or #claimed == args.room then break end
    end
  end
  if args.overdraft > 0 then claim_nested(claimed) end
  if #claimed > 0 then
    count_busy_time(args.model, args.replica)
    if has_rivals then add(increments_of(key.totals(args.model)), 'turn', #claimed) end
    call('HINCRBY', key.running(args.model), args.replica, #claimed)
    call('HSET', key.claimed_at(args.model), args.replica, now)
  end
  return claimed, is_drained
end

for _, outcome in ipairs(args.outcomes) do settle(args.replica, outcome) end

local leased = tonumber(call('ZSCORE', key.leases, args.replica) or 0) > now
local filled_lists = leased and call('EXISTS', unpack(lists)) or 0
local claimed, more = {}, filled_lists > 0
if more and args.room > 0 or leased and args.overdraft > 0 then
  local is_drained
  claimed, is_drained = claim(filled_lists > 1)
  more = not is_drained and has_messages(args.model)
end

local jobs = {}
for i, pair in ipairs(claimed) do
  local job, message = pair[1], pair[2]
  job.batch_size = args.holding + #claimed
  local record = cjson.encode(job)
  call('SET', key.job(job.id), record)
  jobs[2 * i - 1], jobs[2 * i] = record, message
end

if more and #jobs > 0 then ring(args.model) end
if leased and not more then call('DEL', key.bell(args.model)) end
local dropped = call('LPOP', key.dropped(args.replica), CHUNK) or {}
return { clock, more and 1 or 0, dropped, jobs }
