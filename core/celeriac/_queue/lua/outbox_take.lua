-- Hands out an outbox's due entries. Each falls due again after hold_s, in case its taker dies.
-- args: outbox, limit, hold_s
-- Returns [{job id, the entry's key, tries so far}].

local entries = {}
for i, id in ipairs(due_by_now(key.due(args.outbox), args.limit)) do
  write('ZADD', key.due(args.outbox), now + args.hold_s, id)
  local tries = tonumber(call('HGET', key.tries(args.outbox), id)) or 0
  entries[i] = { id, key.outbox_entry(args.outbox, id), tries }
end
return entries
