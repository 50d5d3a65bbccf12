-- Reads what has become of jobs, without their places in line or large outputs.
-- args: ids
-- Returns per id {record, token, worker} for a live job, or else the start of its result entry.

local MAX_ENTRY_BYTES = 32768

local workers = {}
local function worker_of(replica)
  if not workers[replica] then
    local info = call('HGET', key.replicas, replica)
    workers[replica] = info and cjson.decode(info).worker or ''
  end
  return workers[replica]
end

local function state_of(id)
  local blob = call('GET', key.job(id))
  if not blob then return call('GETRANGE', key.result(id), 0, MAX_ENTRY_BYTES) end
  local job, record = split(blob)
  if call('ZSCORE', key.order(job.model, job.level), id) then return { record, false, '' } end
  local replica, token = holder_of(job)
  return { record, token or false, replica and worker_of(replica) or '' }
end

local states = {}
for i, id in ipairs(args.ids) do states[i] = state_of(id) end
return states
