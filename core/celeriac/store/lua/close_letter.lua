-- Removes a letter from its outbox, or with retry_in_s, makes it due again.
-- args: outbox, id, retry_in_s?, tries

if not args.retry_in_s then
  call('ZREM', key.due(args.outbox), args.id)
  call('HDEL', key.letters(args.outbox), args.id)
  call('HDEL', key.tries(args.outbox), args.id)
elseif call('HEXISTS', key.letters(args.outbox), args.id) == 1 then
  call('ZADD', key.due(args.outbox), now + args.retry_in_s, args.id)
  call('HSET', key.tries(args.outbox), args.id, args.tries)
end
