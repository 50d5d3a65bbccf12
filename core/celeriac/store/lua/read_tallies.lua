-- Reads what metrics and `celeriac status` are made from.
-- Returns packed tallies.Readings.

local function numbers(hash)
  local flat, pairs = call('HGETALL', hash), {}
  for i = 1, #flat, 2 do table.insert(pairs, { flat[i], tonumber(flat[i + 1]) }) end
  return pairs
end

tally_timings()
local models = {}
for _, model in ipairs(call('HKEYS', key.models)) do
  table.insert(models, { model, numbers(key.tally(model)), numbers(key.tally(model, 'older')) })
end

local gateways = {}
for _, report in ipairs(call('HVALS', key.gateways)) do
  report = cjson.decode(report)
  if report.until_at > now then table.insert(gateways, report) end
end

return cmsgpack.pack({
  now = now,
  models = models,
  gateways = gateways,
  memory = (memory_in_use()),
  unarchived = call('LLEN', key.outcomes),
  webhooks = call('ZCARD', key.due('webhooks')),
})
