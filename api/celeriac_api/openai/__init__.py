"""OpenAI's routes. `celeriac._openai` translates their bodies; this package runs the jobs."""
