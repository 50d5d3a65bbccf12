-- Records how busy a gateway is, and forgets the gateways that have stopped saying so.
-- args: name, cpu, ttl_s
-- Returns whether this gateway was known.

local report = { name = args.name, cpu = args.cpu, until_at = now + args.ttl_s }
local is_new = call('HSET', key.gateways, args.name, cjson.encode(report))
for _, other in ipairs(call('HVALS', key.gateways)) do
  other = cjson.decode(other)
  if other.until_at <= now then call('HDEL', key.gateways, other.name) end
end
return 1 - is_new
