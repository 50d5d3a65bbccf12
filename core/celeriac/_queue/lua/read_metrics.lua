-- Reads what metrics and `celeriac status` are made from, but for each model's counters.
-- Returns {models, gateways' reports, packed gauges}.

local gauges = { memory_share(), call('LLEN', key.outcomes), call('ZCARD', key.due('webhooks')) }
return { call('HKEYS', key.specs), call('HVALS', key.gateways), cmsgpack.pack(gauges) }
