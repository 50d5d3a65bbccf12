import asyncio

from celeriac import InvalidInput


async def score(run, request):
    """Fetches a customer's features once, and asks several models about them at the same time."""
    customer = request.get("customer") if isinstance(request, dict) else None
    if not isinstance(customer, int):
        raise InvalidInput('expected {"customer": NUMBER}')
    url = f"{run.options['store']}/features"
    async with run.http.get(url, params={"customer": customer}, raise_for_status=True) as response:
        features = await response.json()
    models = run.params["models"]
    answers = await asyncio.gather(*(run.call(model, [features]) for model in models))
    return {model: chance for model, [[_, chance]] in zip(models, answers, strict=True)}
