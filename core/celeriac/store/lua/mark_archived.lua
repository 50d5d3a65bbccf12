-- Lets the results of archived jobs expire, and deletes the oldest early when memory is short.
-- args: ids, ttl_s
-- Returns whether to go on without a pause: memory is short, or the log is long.

-- Below admission's ceilings, so that results that are safe in SQL never cause a refusal.
local MEMORY_CEILING = 0.3

local archived = {}
for _, id in ipairs(args.ids) do
  -- Another keeper may have archived these first.
  if call('LINDEX', key.outcomes, 0) == id then
    call('LPOP', key.outcomes)
    call('PEXPIRE', key.result(id), math.ceil(args.ttl_s * 1000))
    call('DEL', key.message(id))
    table.insert(archived, id)
  end
end
if #archived > 0 then call('ZADD', key.archived, now + args.ttl_s, table.concat(archived, ' ')) end
call('ZREMRANGEBYSCORE', key.archived, '-inf', now)

local is_short = memory_in_use() > MEMORY_CEILING
local oldest = is_short and call('ZPOPMIN', key.archived)[1]
for id in (oldest or ''):gmatch('%S+') do call('DEL', key.result(id)) end
local left = call('LLEN', key.outcomes)
return (oldest or left >= (is_short and 1 or CHUNK)) and 1 or 0
