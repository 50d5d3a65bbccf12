-- Taking jobs off a model's queue. `taken` gathers each one's id, blob and length of record.

-- Of every TURNS jobs, one is taken from the lowest priority that waits and one from normal.
local TURNS = 20
local STRICT = { HIGH, NORMAL, LOW, LOWEST }
local ORDER_AT_TURN = { [9] = { NORMAL, HIGH, LOW, LOWEST }, [19] = { LOW, LOWEST, NORMAL, HIGH } }

local function take(taken, job, blob, length)
  stop_waiting(job)
  taken[#taken + 1] = { job.id, blob, length }
end

-- Pops the first of kombu's lists that has anything. Gives its level, and how many jobs that was.
local function pop_list(model, order, most)
  local list = key.list
  local popped = call('LMPOP', '4', list(model, order[1]), list(model, order[2]),
    list(model, order[3]), list(model, order[4]), 'RIGHT', 'COUNT', integer(most))
  if not popped then return end
  local level, count, adopted = HIGH, 0, {}
  while list(model, level) ~= popped[1] do level = level + 1 end
  for _, item in ipairs(popped[2]) do
    if item == PLACEHOLDER then
      count = count + 1
    else
      adopted[#adopted + 1] = adopt(item, model, level)
    end
  end
  for i = #adopted, 1, -1 do start_waiting(adopted[i], front_tag(adopted[i])) end
  if adopted[1] then flush() end
  return level, count + #adopted
end

-- Says whether the batch may grow further. A job that is suspected of ending processes runs alone.
local function pop_jobs(taken, model, level, count, holding)
  local order, names, is_open = key.order(model, level), {}, true
  local popped = call('ZPOPMIN', order, integer(count))
  for i = 1, #popped / 2 do names[i] = key.job(popped[2 * i - 1]) end
  for i, blob in ipairs(get_all(names)) do
    local length, job = cmsgpack.unpack_one(blob)
    if is_open and not (job.suspect and holding + #taken > 0) then
      take(taken, job, blob, length)
    else
      call('ZADD', order, popped[2 * i], job.id)
      call('RPUSH', key.list(model, level), PLACEHOLDER)
    end
    is_open = is_open and not job.suspect
  end
  return is_open
end

-- Turns are counted only while priorities compete.
local function claim(taken, model, room, holding, has_rivals)
  local totals = has_rivals and totals_of(model, true)
  for _ = 1, room + CHUNK do
    local before, order = #taken, totals and ORDER_AT_TURN[totals[TURN] % TURNS] or STRICT
    local level, count = pop_list(model, order, totals and 1 or room - before)
    local is_open = level and (count == 0 or pop_jobs(taken, model, level, count, holding))
    if totals then totals[TURN] = totals[TURN] + #taken - before end
    if not is_open or #taken == room or not totals and count > 0 then return end
  end
end

-- Runs that wait for other runs may fill every replica, so those others are claimed out of turn.
local function claim_nested(taken, model, room)
  flush()
  for _, id in ipairs(call('ZRANGE', key.nested(model), 0, room - 1)) do
    local blob = call('GET', key.job(id))
    local length, job = cmsgpack.unpack_one(blob)
    if call('ZREM', key.order(model, job.level), id) == 1 then
      call('LREM', key.list(model, job.level), 1, PLACEHOLDER)
      take(taken, job, blob, length)
    end
  end
end

-- Gives the claim's token.
local function start_running(taken, model, replica, holding)
  local batches, held = batches_of(model, true), key.held(replica)
  batches[replica] = { (batches[replica] and batches[replica][1] or 0) + #taken, now }
  local token = string.format('%d %d', now * 1e6, holding + #taken)
  for _, job in ipairs(taken) do write('HSET', held, job[1], token) end
  return token
end

-- Takes the wake-up of the first of these models that has one.
local function woken_among(models)
  local words = { 'LMPOP', #models }
  for i, model in ipairs(models) do words[i + 2] = key.wakeup(model) end
  table.insert(words, 'LEFT')
  return (call(unpack(words)) or NONE)[1]
end
