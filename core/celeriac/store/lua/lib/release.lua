-- Taking jobs back from a replica.

-- A crash may be bad luck, so a job gets three. A job that hangs alone would hang again.
local MAX_STRIKES = { model_crashed = 3, model_timeout = 1 }

-- Puts a replica's jobs back at the front, except those in the set `keep`. With `blame` (an
-- error) they will be claimed alone, and one that was alone already gets a strike.
-- Returns the records of the jobs that failed.
local function hand_back(replica, blame, keep)
  local held, jobs, failed = call('HGETALL', key.held(replica)), {}, {}
  for i = 1, #held, 2 do
    local job = not keep[held[i]] and load_job(held[i])
    if job then table.insert(jobs, { job, held[i + 1] }) end
  end
  table.sort(jobs, function(a, b) return a[1].id > b[1].id end)

  for _, pair in ipairs(jobs) do
    local job, message = pair[1], pair[2]
    if blame then
      job.suspect = true
      if #jobs == 1 and job.batch_size == 1 then job.strikes = (job.strikes or 0) + 1 end
    end
    if blame and (job.strikes or 0) >= MAX_STRIKES[blame.code] and job.batch_size == 1 then
      finish(job, { status = 'failed', error = blame })
      table.insert(failed, cjson.encode(job))
    else
      stop_running(job)
      job.started_at, job.batch_size = nil, nil
      start_waiting(job, message, 'RPUSH')
      ring(job.model)
    end
  end
  return failed
end

local function release(replica, blame)
  local failed = hand_back(replica, blame, {})
  call('ZREM', key.leases, replica)
  call('HDEL', key.replicas, replica)
  call('DEL', key.dropped(replica))
  call('PUBLISH', key.fleet_changed, '')
  return failed
end
