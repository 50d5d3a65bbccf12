import asyncio
from functools import cache

from tokenizers import Tokenizer

from celeriac import InvalidInput

load_tokenizer = cache(Tokenizer.from_pretrained)


async def summarize(run, document):
    """Summarizes a document's pieces at the same time, then those summaries, until one is left."""
    if not isinstance(document, str) or not document.strip():
        raise InvalidInput("expected a document, as a string")
    tokenizer = await run.compute(load_tokenizer, run.options["tokenizer"])
    while True:
        pieces = await run.compute(split, document, tokenizer, run.options["piece_tokens"])
        summaries = await asyncio.gather(*(run.call("summarizer", piece) for piece in pieces))
        document = " ".join(summary["text"] for summary in summaries)
        if len(pieces) == 1:
            return {"text": document}


def split(text, tokenizer, limit):
    """Pieces of at most `limit` tokens. Each ends with a sentence if its second half has one."""
    spans = tokenizer.encode(text, add_special_tokens=False).offsets
    cuts, first = [0], 0
    while len(spans) - first > limit:
        later_half = range(first + limit, first + limit // 2, -1)
        ends = (n for n in later_half if text[spans[n - 1][1] - 1] in ".!?")
        first = next(ends, first + limit)
        cuts.append(spans[first][0])
    return [text[start:stop] for start, stop in zip(cuts, [*cuts[1:], None], strict=True)]
