-- Reads the backlogs that deadlines are judged against.
-- args: models

local backlogs = {}
for i, model in ipairs(args.models) do backlogs[i] = backlog_of(model) end
return cmsgpack.pack(backlogs)
