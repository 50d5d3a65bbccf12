-- Reads some models' counters.
-- args: models, with_older
-- Returns [{jobs accepted, counters, their older copy}].

local rows = {}
for i, model in ipairs(args.models) do
  rows[i] = { totals_of(model)[ACCEPTED], call('HGETALL', key.counters(model)),
    args.with_older and call('HGETALL', key.counters(model, 'older')) or {} }
end
return rows
