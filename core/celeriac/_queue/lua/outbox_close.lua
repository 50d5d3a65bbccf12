-- Removes an entry from its outbox, or with retry_in_s, makes it due again.
-- args: outbox, id, retry_in_s?, tries

if not args.retry_in_s then
  call('ZREM', key.due(args.outbox), args.id)
  call('HDEL', key.tries(args.outbox), args.id)
  call('UNLINK', key.outbox_entry(args.outbox, args.id))
elseif call('ZSCORE', key.due(args.outbox), args.id) then
  call('ZADD', key.due(args.outbox), now + args.retry_in_s, args.id)
  call('HSET', key.tries(args.outbox), args.id, args.tries)
end
