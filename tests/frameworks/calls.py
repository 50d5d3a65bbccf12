"""What `check.py` runs in the frameworks' environment: `calls.py FRAMEWORK BASE_URL`."""

import json
import sys
from typing import Literal

import pydantic

CHAT, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."
TOO_LONG = "storm " * 9000
TEXTS = ["A cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates have risen."]


class Capital(pydantic.BaseModel):
    """The capital of a country."""

    city: Literal["Paris", "Lyon", "Rome"]


def check(name, holds):
    print(f"{name}: {'ok' if holds else 'FAILED'}", flush=True)
    if not holds:
        sys.exit(f"{name} failed.")


def raises(kind, call):
    try:
        call()
    except kind:
        return True
    return False


def are_embeddings(vectors):
    cat, kitten, rates = vectors

    def likeness(other):
        return sum(a * b for a, b in zip(cat, other, strict=True))

    return len(cat) == 384 and likeness(kitten) > 0.5 > likeness(rates)


def langchain(url):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    for route, options in (("chat", {}), ("responses", {"use_responses_api": True})):
        model = ChatOpenAI(model=CHAT, base_url=url, api_key="none", **options)
        answer = model.invoke(QUESTION)
        check(route, answer.text == ANSWER and answer.usage_metadata["output_tokens"] == 8)
        pieces = [chunk.text for chunk in model.stream(QUESTION) if chunk.text]
        check(f"{route}, streamed", "".join(pieces) == ANSWER and len(pieces) > 1)
        for method in ("json_schema", "function_calling"):
            capital = model.with_structured_output(Capital, method=method).invoke(QUESTION)
            check(f"{route}, structured by {method}", isinstance(capital, Capital))
        overflows = raises(ContextOverflowError, lambda model=model: model.invoke(TOO_LONG))
        check(f"{route}, too long", overflows)
    embedder = OpenAIEmbeddings(
        model=EMBEDDER, base_url=url, api_key="none", check_embedding_ctx_length=False
    )
    check("embeddings", are_embeddings(embedder.embed_documents(TEXTS)))


def litellm(url):
    import litellm

    where = {"api_base": url, "api_key": "none"}

    def ask(question=QUESTION, **fields):
        messages = [{"role": "user", "content": question}]
        return litellm.completion(f"openai/{CHAT}", messages, **where, **fields)

    check("chat", ask().choices[0].message.content == ANSWER)
    pieces = [text for chunk in ask(stream=True) if (text := chunk.choices[0].delta.content)]
    check("chat, streamed", "".join(pieces) == ANSWER and len(pieces) > 1)
    capital = json.loads(ask(response_format=Capital).choices[0].message.content)
    check("chat, structured", Capital(**capital).city == "Paris")
    check("chat, too long", raises(litellm.ContextWindowExceededError, lambda: ask(TOO_LONG)))
    response = litellm.responses(model=f"openai/{CHAT}", input=QUESTION, **where)
    check("responses", response.output[0].content[0].text == ANSWER)
    embedded = litellm.embedding(f"openai/{EMBEDDER}", TEXTS, **where)
    check("embeddings", are_embeddings([it["embedding"] for it in embedded.data]))
    origin, search = url.removesuffix("/v1"), {"query": "What do banks charge?", "documents": TEXTS}
    for provider, path in (("hosted_vllm", "/rerank"), ("jina_ai", "/v1"), ("cohere", "/v2")):
        ranked = litellm.rerank(
            f"{provider}/ranker", **search, top_n=1, api_base=origin, api_key="none"
        )
        best = [(it["index"], it["document"]["text"]) for it in ranked.results]
        check(f"rerank at {path}", best == [(2, TEXTS[2])])


def refuse_other_hosts(event, arguments):
    """A download or a report that the variables in `check.py` have missed is stopped here."""
    if event in ("socket.getaddrinfo", "socket.connect"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if address[0] not in ("127.0.0.1", b"127.0.0.1"):
            refused.append(address[0])
            raise PermissionError(f"This check talks only to loopback, and not to {address[0]}.")


refused = []
sys.addaudithook(refuse_other_hosts)
{"langchain": langchain, "litellm": litellm}[sys.argv[1]](sys.argv[2])
check(f"no other host was asked for {refused}", not refused)
