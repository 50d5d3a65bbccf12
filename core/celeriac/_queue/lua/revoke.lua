-- Celery's revoke, for tasks whose messages no replica has seen yet.
-- args: ids; blobs: their entries

local WEEK_S = 7 * 86400

for i, id in ipairs(args.ids) do
  if call('EXISTS', key.job(id), key.result(id)) == 0 then
    call('SET', key.revoked(id), 1, 'EX', WEEK_S)
    call('SET', key.result(id), blobs[i + 1], 'EX', WEEK_S)
    call('PUBLISH', key.result(id), blobs[i + 1])
  end
end
