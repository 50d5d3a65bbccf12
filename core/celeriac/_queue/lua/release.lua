-- Ends a replica's right to claim, and forgets the replica once its jobs have been taken back.
-- args: replica, if_expired, is_restart
-- Returns whether it still holds jobs.

local lease_end = tonumber(call('ZSCORE', key.lease_ends, args.replica))
if args.if_expired and (not lease_end or lease_end > now) then return 0 end

count_all_stopped(call('HGET', key.lease(args.replica), 'stopping'), args.replica)
-- Counted at the first call, so that whoever sees one of its jobs fail sees the restart too.
local is_first = call('DEL', key.lease(args.replica)) == 1
local info = is_first and args.is_restart and call('HGET', key.replicas, args.replica)
for model in pairs(info and cjson.decode(info).models or {}) do
  call('HINCRBY', key.counters(model), 'restarts', 1)
end
if call('EXISTS', key.held(args.replica)) == 1 then return 1 end

call('ZREM', key.lease_ends, args.replica)
call('HDEL', key.replicas, args.replica)
call('PUBLISH', key.cluster_changed, '')
return 0
