-- Checks each job against its model's limits, and queues it.
-- args: requests = [submissions.EnqueueRequest]; blobs: each job's record and payload
-- Returns packed [enqueue.EnqueueResult], or only the position of an accepted job whose caller
--   waits.

local function enqueue(job, request, blob)
  local model = job.model
  if not is_registered(model) then return { result = 'unknown_model' } end
  if request.upload and call('EXISTS', key.upload(request.upload)) == 0 then
    return { result = 'upload_lost' }
  end
  local tag, ahead = fair_place(job)
  -- A step's run was accepted, so a step is never refused.
  local position = job.parent and 0 or depth_above(model, job.level) + ahead
  local limit = not job.parent and limit_in_the_way(job, request, position)
  if limit then
    call('HINCRBY', key.counters(model), 'admitted:' .. limit, '1')
    return { result = limit, position = position, backlog = backlog_of(model) }
  end

  -- While jobs wait, each claim wakes the next replica.
  if depth(model, job.level) == 0 then wake_replica(model) end
  store(job, request, blob)
  local slack = request.max_load and request.max_load - position - running_jobs(model) or 0
  join_queue(job, tag, request.charge, slack)
  local totals = totals_of(model, true)
  totals[ACCEPTED] = totals[ACCEPTED] + 1
  return job.reply_to and position or { position = position, backlog = backlog_of(model) }
end

local results = {}
for i, request in ipairs(args.requests) do
  local _, job = cmsgpack.unpack_one(blobs[i + 1])
  results[i] = earlier_result(job, request) or enqueue(job, request, blobs[i + 1])
  if request.upload then write('UNLINK', false, key.upload(request.upload)) end
end
return cmsgpack.pack(results)
