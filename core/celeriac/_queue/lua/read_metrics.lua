-- Reads what metrics and `celeriac status` are made from.
-- Returns {[{model, jobs accepted, counters, their older copy}], gateways' reports, packed gauges}.

local models = {}
for i, model in ipairs(call('HKEYS', key.specs)) do
  models[i] = { model, totals_of(model)[ACCEPTED], call('HGETALL', key.counters(model)),
    call('HGETALL', key.counters(model, 'older')) }
end
local gauges = { memory_share(), call('LLEN', key.outcomes), call('ZCARD', key.due('webhooks')) }
return { models, call('HVALS', key.gateways), cmsgpack.pack(gauges) }
