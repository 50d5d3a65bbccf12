-- Celery's revoke: cancels jobs, also those whose messages no replica has seen yet.
-- args: ids

local WEEK_S = 7 * 86400

for _, id in ipairs(args.ids) do
  local job = load_job(id)
  if job then
    interrupt(job, 'canceled', CANCELED)
  elseif call('EXISTS', key.result(id)) == 0 then
    local entry = celery_entry(id, 'canceled', celery_exception('canceled'))
    call('SET', key.revoked(id), 1, 'EX', WEEK_S)
    call('SET', key.result(id), entry, 'EX', WEEK_S)
    call('PUBLISH', key.result(id), entry)
  end
end
