-- Extends the leases of a worker's replicas and records their state.
-- args: lease_s, replicas = [{id, info}], announce
-- Returns whether all were known. If not, Redis may have lost its data, and with it the registry.

local added = 0
for _, replica in ipairs(args.replicas) do
  added = added + call('ZADD', key.leases, now + args.lease_s, replica.id)
  call('HSET', key.replicas, replica.id, replica.info)
end
if args.announce then call('PUBLISH', key.fleet_changed, '') end
return added == 0 and 1 or 0
