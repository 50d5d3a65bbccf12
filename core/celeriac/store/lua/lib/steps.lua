-- The steps of a pipeline's run, which are kept beside it so that a run that starts again finds them.

local function may_have_steps(job)
  local spec = spec_of(job.model)
  return not spec or spec.runtime == 'pipeline'
end

local function outline(step)
  return {
    id = step.id, model = step.model, status = step.status,
    created_at = step.created_at, started_at = step.started_at, finished_at = step.finished_at,
  }
end

local function keep_step(step, entry)
  call('HSET', key.steps(step.parent), step.id, cjson.encode(outline(step)))
  call('HSET', key.step_results(step.parent), step.id, entry)
end

-- The outlines of a job's steps, or nil. `on_live` is first called for each that has not ended.
local function steps_of(job, on_live)
  if not may_have_steps(job) then return end
  local stored, steps = call('HGETALL', key.steps(job.id)), {}
  for i = 1, #stored, 2 do
    local live = stored[i + 1] == '' and load_job(stored[i])
    if live and on_live then on_live(live) end
    if live or stored[i + 1] ~= '' then
      table.insert(steps, live and outline(live) or cjson.decode(stored[i + 1]))
    end
  end
  return steps[1] and steps or nil
end
