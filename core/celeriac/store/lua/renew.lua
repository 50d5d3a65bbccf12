-- Extends the leases of a worker's replicas and records their state.
-- args: lease_s, replicas = [{id, info}], announce
-- Returns whether the registry needs nothing from this worker. It does if a replica was unknown,
-- as when Redis has lost its data, or if another worker has removed a model that this one serves.

local added = 0
for _, replica in ipairs(args.replicas) do
  added = added + call('ZADD', key.leases, now + args.lease_s, replica.id)
  call('HSET', key.replicas, replica.id, replica.info)
end
if args.announce then call('PUBLISH', key.fleet_changed, '') end
for _, model in ipairs(call('SMEMBERS', key.removed)) do
  for _, replica in ipairs(args.replicas) do
    if cjson.decode(replica.info).models[model] then return 0 end
  end
end
return added == 0 and 1 or 0
