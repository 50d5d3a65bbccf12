-- Sets a time for the results of archived jobs to go, and deletes the oldest when memory is short.
-- args: first (id), count, kept (ids in one string), unwanted = [ids whose results go now],
--       failed = [ids whose payloads were kept], ttl_s
-- Returns whether to go on without a pause: memory is short, or the log is long.

-- Below admission's ceilings, so that results that are safe in SQL never cause a refusal.
local MEMORY_CEILING = 0.3
local DAY_S = 86400

-- Another keeper may have archived these first.
if args.count > 0 and (call('LINDEX', key.outcomes, 0) or ''):match('%S+') == args.first then
  call('LTRIM', key.outcomes, args.count, -1)
  call('SET', key.keeper_seen, '1', 'EX', DAY_S)
  if args.kept ~= '' then call('ZADD', key.archived, now + args.ttl_s, args.kept) end
  for _, id in ipairs(args.unwanted) do write('UNLINK', false, key.result(id)) end
  for _, id in ipairs(args.failed) do write('UNLINK', false, key.payload(id)) end
end

local is_short = memory_share() > MEMORY_CEILING
local oldest = is_short and call('ZPOPMIN', key.archived)[1]
for id in (oldest or ''):gmatch('%S+') do write('UNLINK', false, key.result(id)) end
return (oldest or call('LLEN', key.outcomes) >= (is_short and 1 or CHUNK)) and 1 or 0
