-- Lists a model's waiting jobs at one level, or one API key's, in the order in which they will run.
-- args: model, level, caller?, limit, after? = [tag, id], adopts
-- With `adopts`, stock clients' messages become jobs first, a chunk at a time.
-- Returns {[id, tag, ...], whether messages are left to adopt}.

local model, level = args.model, args.level
local order = args.caller and key.own_order(args) or key.order(model, level)
local list = key.list(model, level)

local function has_messages() return call('LLEN', list) > call('ZCARD', order) end

if args.adopts and notice_purge(model, level) < depth(model, level) then
  for _, item in ipairs(call('RPOP', list, CHUNK)) do
    local job = item ~= PLACEHOLDER and adopt(item, model, level)
    if job then start_waiting(job, front_tag(job)) end
    if job or item == PLACEHOLDER then write('LPUSH', list, PLACEHOLDER) end
  end
  flush()
end

local first = 0
if args.after then
  local rank = call('ZRANK', order, args.after[2])
  first = rank and rank + 1
    or call('ZCOUNT', order, '-inf', '(' .. string.format('%.17g', args.after[1]))
end
local jobs = call('ZRANGE', order, first, first + args.limit - 1, 'WITHSCORES')
return { jobs, args.adopts and has_messages() and 1 or 0 }
