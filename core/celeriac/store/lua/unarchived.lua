-- Lists the oldest outcomes that are not in SQL yet, as many as fit in max_bytes.
-- args: max_bytes

local ids, bytes = {}, 0
for _, id in ipairs(call('LRANGE', key.outcomes, 0, CHUNK - 1)) do
  table.insert(ids, id)
  bytes = bytes + call('STRLEN', key.result(id)) + call('STRLEN', key.message(id))
  if bytes > args.max_bytes then break end
end
return ids
