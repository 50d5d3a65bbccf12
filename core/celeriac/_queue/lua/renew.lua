-- Extends the leases of a worker's replicas and records their state.
-- args: lease_s, replicas = {id: info}, announce
-- Returns {how many of them were unknown, the models that have been removed}.

local added = 0
for replica, info in pairs(args.replicas) do
  added = added + call('ZADD', key.lease_ends, now + args.lease_s, replica)
  call('HSETNX', key.lease(replica), 'epoch', '0')
  write('HSET', key.replicas, replica, info)
end
if args.announce then call('PUBLISH', key.cluster_changed, '') end
return { added, call('SMEMBERS', key.removed) }
