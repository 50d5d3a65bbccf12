-- Extends the leases of a worker's replicas and records their state.
-- args: lease_s, replicas = [{id, info}], announce
-- Returns whether Redis still has its data, and with it the registry.

for _, replica in ipairs(args.replicas) do
  call('ZADD', key.leases, now + args.lease_s, replica.id)
  call('HSET', key.replicas, replica.id, replica.info)
end
if args.announce then call('PUBLISH', key.fleet_changed, '') end
return call('EXISTS', key.models)
