-- Reads the jobs that replicas hold. With `epoch`, the replica's earlier calls can claim no more.
-- args: replicas? (by default all), epoch?
-- Returns [{replica, [record, token, ...]}].

local replies = {}
for i, replica in ipairs(args.replicas or call('ZRANGE', key.lease_ends, 0, -1)) do
  if args.epoch and call('EXISTS', key.lease(replica)) == 1 then
    call('HSET', key.lease(replica), 'epoch', args.epoch)
  end
  local held = call('HGETALL', key.held(replica))
  for n = 1, #held, 2 do held[n] = select(2, split(call('GET', key.job(held[n])))) end
  replies[i] = { replica, held }
end
return replies
