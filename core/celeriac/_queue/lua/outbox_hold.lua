-- Puts off the time at which entries that were taken fall due again.
-- args: outbox, ids, hold_s

local words, due_at = {}, tostring(now + args.hold_s)
for i, id in ipairs(args.ids) do words[2 * i - 1], words[2 * i] = due_at, id end
if words[1] then call('ZADD', key.due(args.outbox), 'XX', 'GT', unpack(words)) end
