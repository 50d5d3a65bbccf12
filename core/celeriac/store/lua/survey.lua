-- Reads the registry, the live replicas, and the backlog of each model that has one.
-- Returns {specs, replicas, packed [[model, backlog]]}.

local replicas = {}
for _, id in ipairs(call('ZRANGE', key.leases, now, '+inf', 'BYSCORE')) do
  table.insert(replicas, call('HGET', key.replicas, id))
end

local backlogs = {}
for _, model in ipairs(call('HKEYS', key.models)) do
  if has_messages(model) or call('EXISTS', key.running(model)) == 1 then
    local backlog = backlog_of(model)
    for level = HIGH, LOWEST do
      local oldest = call('ZRANGE', key.waiting(model, level), 0, 0, 'WITHSCORES')[2]
      if oldest then backlog.oldest_s = math.max(backlog.oldest_s or 0, now - oldest) end
    end
    table.insert(backlogs, { model, backlog })
  end
end
return { call('HVALS', key.models), replicas, cmsgpack.pack(backlogs) }
