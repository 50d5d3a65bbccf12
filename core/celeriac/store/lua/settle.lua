-- Settles jobs for a replica that claims on another connection.
-- args: replica, outcomes (as in exchange.lua)

for _, outcome in ipairs(args.outcomes) do settle(args.replica, outcome) end
