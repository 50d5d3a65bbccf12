-- Start-time fair queueing among API keys, within one model and priority level.
--
-- Jobs run in the order of their start tags. A job's tag is its key's finish tag, or the tag at
-- the head of the queue if that is later. The finish tag then grows by the job's `charge`: its
-- work over the key's weight. A job without a key goes to the tail.

-- What one script knows of a level's queue. It is kept current, as the writes go out later.
local function lane_of(model, level)
  local shares = key.shares(model, level)
  if not cache[shares] then
    local waiting = notice_purge(model, level)
    if waiting == 0 then
      call('UNLINK', shares)
      totals_of(model)[TAIL + level] = -1
    end
    cache[shares] = {
      order = key.order(model, level), shares = shares, stock = depth(model, level) - waiting,
      head = waiting == 0 and 0,
    }
  end
  return cache[shares]
end

local function tail_of(job) return totals_of(job.model)[TAIL + job.level] end

local function jobs_passed(lane) return tonumber(call('HGET', lane.shares, ':passed')) or 0 end

-- The last tag that no job may go ahead of, because a deadline there has no slack left.
local function barrier_of(job, lane)
  local slack, stored = key.slack(job.model, job.level), call('HGET', lane.shares, ':barrier')
  local barrier = tonumber(stored) or -math.huge
  for _, id in ipairs(call('ZRANGE', slack, '-inf', jobs_passed(lane), 'BYSCORE')) do
    local tag = tonumber(call('ZSCORE', lane.order, id))
    if tag and tag > barrier then
      barrier = tag
      call('HSET', lane.shares, ':barrier', integer(tag))
    end
    call('ZREM', slack, id)
  end
  return barrier
end

-- Gives a new job's start tag, and how many jobs of its level wait ahead of it.
local function fair_place(job)
  local lane, last = lane_of(job.model, job.level), depth(job.model, job.level)
  if not job.caller then return tail_of(job) + 1, last end
  lane.head = lane.head or tag_at(lane.order, '0')
  local finish_tag = cache[key.own_order(job)] or call('HGET', lane.shares, job.caller)
  local tag = math.max(lane.head, tonumber(finish_tag) or lane.head)
  if tag > tail_of(job) then return tag, last end
  flush()
  tag = math.max(tag, barrier_of(job, lane) + 1)
  return tag, lane.stock + call('ZCOUNT', lane.order, '-inf', integer(tag))
end

-- `slack` is how many later jobs may pass this one, if it has a deadline.
local function join_queue(job, tag, charge, slack)
  local lane, list = lane_of(job.model, job.level), key.list(job.model, job.level)
  if tag <= tail_of(job) then
    call('HINCRBY', lane.shares, ':passed', '1')
  else
    totals_of(job.model, true)[TAIL + job.level] = tag
  end
  if job.deadline_at then
    write('ZADD', key.slack(job.model, job.level), integer(jobs_passed(lane) + slack), job.id)
  end
  if job.caller then
    cache[key.own_order(job)] = tag + charge
    write('HSET', lane.shares, job.caller, integer(tag + charge))
  end
  start_waiting(job, tag)
  write('LPUSH', list, PLACEHOLDER)
  cache[list] = cache[list] + 1
end

-- A key is not charged for jobs that left the end of its backlog without running.
local function refund(job, tag)
  flush()
  local shares = key.shares(job.model, job.level)
  local last = tag_at(key.own_order(job), '-1')
  if not last then
    call('HDEL', shares, job.caller)
  elseif last < tag then
    call('HSET', shares, job.caller, integer(tag))
  end
end
