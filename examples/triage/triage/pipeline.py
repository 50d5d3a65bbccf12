async def triage(run, features):
    """Screens every input, and gives the rare suspicious one to a second model."""
    [[risk]] = (await run.call("screen", {"x": [features]}))["score"]
    if risk <= 0.99:
        return {"risk": risk}
    [kinds] = (await run.call("detail", {"x": [features]}))["score"]
    return {"risk": risk, "kind": kinds.index(max(kinds))}
