-- Reads the registry, the live replicas, and the backlog of each model that has one.
-- Returns {specs, replicas, packed [[model, backlog]], the paused models}.

-- Other keys' jobs may stand before the oldest, so it is sought among the first few.
-- Ids sort by time.
local function oldest_s(model)
  local oldest
  for level = HIGH, LOWEST do
    local ids = call('ZRANGE', key.order(model, level), '0', '15')
    table.sort(ids)
    local id = ids[1]
    if id then oldest = math.max(oldest or 0, now - split(call('GET', key.job(id))).created_at) end
  end
  return oldest
end

local backlogs = {}
for _, model in ipairs(call('HKEYS', key.specs)) do
  if filled_lists(model) > 0 or next(batches_of(model)) then
    local backlog = backlog_of(model)
    backlog.oldest_s = oldest_s(model)
    table.insert(backlogs, { model, backlog })
  end
end
local live = call('ZRANGE', key.lease_ends, now, '+inf', 'BYSCORE')
local paused = call('SMEMBERS', key.paused)
return { call('HVALS', key.specs), get_all(live, key.replicas), cmsgpack.pack(backlogs), paused }
