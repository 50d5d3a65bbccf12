-- Lets the results of archived jobs expire, and deletes the oldest early when memory is short.
-- args: ids, failed = [ids whose messages were kept], ttl_s
-- Returns whether to go on without a pause: memory is short, or the log is long.

-- Below admission's ceilings, so that results that are safe in SQL never cause a refusal.
local MEMORY_CEILING = 0.3

local is_in_sql = {}
for _, id in ipairs(args.ids) do is_in_sql[id] = true end

-- Another keeper may have archived some of these first.
local archived, expires_ms = {}, string.format('%d', (now + args.ttl_s) * 1000)
for _, id in ipairs(#args.ids > 0 and call('LRANGE', key.outcomes, 0, #args.ids - 1) or {}) do
  if not is_in_sql[id] then break end
  call('PEXPIREAT', key.result(id), expires_ms)
  table.insert(archived, id)
end
if #archived > 0 then
  call('LTRIM', key.outcomes, #archived, -1)
  call('ZADD', key.archived, now + args.ttl_s, table.concat(archived, ' '))
end
for _, id in ipairs(args.failed) do call('DEL', key.message(id)) end
call('ZREMRANGEBYSCORE', key.archived, '-inf', now)

local is_short = memory_in_use() > MEMORY_CEILING
local oldest = is_short and call('ZPOPMIN', key.archived)[1]
for id in (oldest or ''):gmatch('%S+') do call('DEL', key.result(id)) end
local left = call('LLEN', key.outcomes)
return (oldest or left >= (is_short and 1 or CHUNK)) and 1 or 0
