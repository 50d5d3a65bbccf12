-- Posts the JSON body that follows `--`, and prints the run's figures as a last line of JSON.

function init(args)
  wrk.method, wrk.body = 'POST', args[1]
  wrk.headers['Content-Type'] = 'application/json'
end

function done(summary, latency)
  local errors = summary.errors
  local unanswered = errors.connect + errors.read + errors.write
  print(string.format('{"rate": %f, "p50_ms": %f, "sent": %d, "failed": %d}',
    (summary.requests - errors.status) / (summary.duration / 1e6), latency:percentile(50) / 1000,
    summary.requests + unanswered, errors.status + unanswered))
end
