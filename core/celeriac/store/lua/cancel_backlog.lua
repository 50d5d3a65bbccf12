-- Cancels a chunk of a model's waiting jobs.
-- args: model
-- Returns {how many, whether more are left}.

local canceled, more = drain(args.model, 'canceled', CANCELED)
return { canceled, more and 1 or 0 }
