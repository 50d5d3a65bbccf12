-- Hands out an outbox's due letters. Each falls due again after hold_s, in case its taker dies.
-- args: outbox, limit, hold_s
-- Returns [{id, payload, tries so far}].

local letters = {}
for _, id in ipairs(due_by_now(key.due(args.outbox), args.limit)) do
  call('ZADD', key.due(args.outbox), now + args.hold_s, id)
  local tries = tonumber(call('HGET', key.tries(args.outbox), id) or 0)
  table.insert(letters, { id, call('HGET', key.letters(args.outbox), id), tries })
end
return letters
