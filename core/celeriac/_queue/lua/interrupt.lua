-- Ends jobs in whatever state they are, behind the back of a replica that may be running them.
-- args: jobs = [Settlement]; blobs: their entries
-- Returns how many had not ended yet.

local ended = 0
for i, settlement in ipairs(args.jobs) do
  local blob = call('GET', key.job(settlement.id))
  if blob then
    local job = split(blob)
    local replica = holder_of(job)
    if replica then
      write('HDEL', key.held(replica), job.id)
      write('UNLINK', false, key.progress(job.id))
      tell_replica(replica, 'dropped', job.id)
      if not tell_replica(replica, 'stopping', job.model) then count_stopped(job.model, replica) end
    elseif call('ZREM', key.deferred, job.id) == 0 then
      local tag = take_out(job)
      if tag and job.caller then refund(job, tag) end
    end
    settlement.streamed = job.streamed -- Its log may have begun since the caller read it.
    finish(settlement, blobs[i + 1], call('HGET', key.listeners, job.id))
    ended = ended + 1
  end
end
return ended
