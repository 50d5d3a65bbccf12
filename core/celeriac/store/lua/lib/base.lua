-- What every script starts with: its named arguments, and the one clock that all processes share.

local call = redis.call
local args = cmsgpack.unpack(ARGV[1])
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

-- The most items that one call works through, so that no script holds Redis for long.
local CHUNK = 500
local IDEMPOTENCY_TTL_S = 86400

local function due_by_now(schedule, limit)
  return call('ZRANGE', schedule, '-inf', now, 'BYSCORE', 'LIMIT', 0, limit)
end

local specs = {}
local function spec_of(model)
  if specs[model] == nil then
    local spec = call('HGET', key.models, model)
    specs[model] = spec and cjson.decode(spec)
  end
  return specs[model]
end

-- The share of Redis's memory that is in use.
local function memory_in_use()
  local info = call('INFO', 'memory')
  local function field(name) return tonumber(info:match('\n' .. name .. ':(%d+)')) end
  local limit = field('maxmemory')
  if limit == 0 then limit = field('total_system_memory') end
  return field('used_memory') / limit, limit
end
