-- Deletes results and idempotency keys whose time is up, and copies the counters now and then.
-- Returns {whether more is left, jobs that were purged, models that have been removed}.

local COPY_COUNTERS_EVERY_S = 10
local RESULT_GROUPS_AT_ONCE = 8
-- A busy client's keys go before recent results do (at 30%) once they take a good share of Redis,
-- and in any case before admission refuses (at 45%). A young key stays.
local KEY_BYTES, CROWDING_SHARE, CROWDING_CEILING, KEY_CEILING = 250, 0.1, 0.25, 0.35
local KEY_SURE_S = 600

local function forget_idempotency_keys()
  local share = memory_share()
  local key_bytes = call('LLEN', key.idempotency_order) * KEY_BYTES
  local is_crowding = key_bytes > CROWDING_SHARE * memory.limit
  local is_short = share > (is_crowding and CROWDING_CEILING or KEY_CEILING)
  for _ = 1, CHUNK do
    local oldest = call('LINDEX', key.idempotency_order, 0)
    local ttl_s = oldest and call('TTL', key.idempotency(oldest))
    if not oldest or ttl_s >= (is_short and IDEMPOTENCY_TTL_S - KEY_SURE_S or 0) then return end
    call('LPOP', key.idempotency_order)
    write('UNLINK', false, key.idempotency(oldest))
  end
  return true
end

local function copy_counters(model)
  local newer, older = key.counters(model, 'newer'), key.counters(model, 'older')
  local has_copy = call('COPY', newer, older, 'REPLACE') == 1
  call('COPY', key.counters(model), newer, 'REPLACE')
  call('HSET', newer, 'at', now)
  if not has_copy then call('COPY', newer, older) end
end

local groups = due_by_now(key.archived, RESULT_GROUPS_AT_ONCE)
for _, group in ipairs(groups) do
  for id in group:gmatch('%S+') do write('UNLINK', false, key.result(id)) end
end
if groups[1] then call('ZREMRANGEBYRANK', key.archived, 0, #groups - 1) end

local models, removed, purged = call('HKEYS', key.specs), call('SMEMBERS', key.removed), {}
local is_copy_due = call('SET', key.counters_copied, 1, 'NX', 'EX', COPY_COUNTERS_EVERY_S)
for _, model in ipairs(is_copy_due and models or {}) do copy_counters(model) end
for _, model in ipairs(removed) do table.insert(models, model) end
for _, model in ipairs(models) do
  for level = HIGH, LOWEST do
    local shares = key.shares(model, level)
    if call('EXISTS', key.order(model, level), shares) > 0 and notice_purge(model, level) == 0 then
      call('UNLINK', shares)
    end
  end
  if not purged[1] then purged = call('ZRANGE', key.purged(model), 0, CHUNK - 1) end
end

for _, model in ipairs(removed) do
  local is_empty = filled_lists(model) + call('EXISTS', key.purged(model)) == 0
  if is_empty and not next(batches_of(model)) then
    call('SREM', key.removed, model)
    if not is_paused(model) then call('DEL', key.totals(model)) end -- It may be registered again.
    call('DEL', key.batches(model), key.wakeup(model), key.counters(model),
      key.counters(model, 'newer'), key.counters(model, 'older'))
  end
end
local has_more = forget_idempotency_keys() or #groups == RESULT_GROUPS_AT_ONCE
return { has_more and 1 or 0, purged, removed }
