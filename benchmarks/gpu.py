"""The generators against batched `generate` on one GPU, in process.

The models have random weights in the shapes of pegasus-large and Llama 3.2 1B, and every length is
forced. This needs only torch and transformers, and downloads nothing:

    PYTHONPATH=core:workers python -m benchmarks.gpu
"""

import argparse
import math
import random
import statistics
import sys
import tempfile
import time
from collections import deque
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from celeriac_workers.runtimes import seq2seq, text_generation
from celeriac_workers.runtimes.base import Failure, Request, Setup


def pegasus(vocabulary, width, layers, heads):
    per_side = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    return transformers.PegasusConfig(
        vocab_size=vocabulary,
        d_model=width,
        max_position_embeddings=1024,
        activation_function="relu",
        scale_embedding=True,
        **{f"{side}_{key}": it for side in ("encoder", "decoder") for key, it in per_side.items()},
    )


def llama(vocabulary, width, layers, heads):
    return transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        tie_word_embeddings=True,
        pad_token_id=0,
    )


TINY = (200, 16, 1, 4)
# Each one's config, its real shape, its class in transformers, and its runtime.
MODELS = {
    "pegasus": (pegasus, (96_103, 1024, 16, 16), transformers.AutoModelForSeq2SeqLM, seq2seq),
    "llama": (llama, (128_256, 2048, 16, 32), transformers.AutoModelForCausalLM, text_generation),
}
SEARCHES = {"greedy": 1, "four beams": 4}
INPUT_TOKENS = 128
MIXED_NEW_TOKENS = (8, 64)
OPEN_LOOP_NEW_TOKENS = 32
OPEN_LOOP_RATE = 40
# Both are for an H100.
TARGET_RATIO = 5
TARGET_P99_S = 0.5


def save_checkpoint(folder, device, config, model_class):
    torch.manual_seed(0)
    with torch.device(device):
        model_class.from_config(config).bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(config.vocab_size)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def make_requests(count, vocabulary, beams, shortest, longest):
    rng, requests = random.Random(0), []
    for number in range(count):
        text = " ".join(f"w{rng.randrange(3, vocabulary)}" for _ in range(INPUT_TOKENS))
        length = rng.randint(shortest, longest)
        params = {"num_beams": beams, "min_new_tokens": length, "max_new_tokens": length}
        requests.append(Request(str(number), text, params))
    return requests


def serve(engine, requests, arrivals_s):
    """Each request's seconds from when it was due to its answer."""
    # As a new caller, or a repeated run would find its prompts in the cache.
    caller = str(time.perf_counter_ns())
    waiting = deque(zip(arrivals_s, (replace(it, caller=caller) for it in requests), strict=True))
    known = {request.id: (due_s, request) for due_s, request in waiting}
    latencies_s, started = [], time.perf_counter()
    while waiting or len(engine):
        if not len(engine):
            time.sleep(max(0, started + waiting[0][0] - time.perf_counter()))
        due, now_s = [], time.perf_counter() - started
        while waiting and waiting[0][0] <= now_s and len(due) < engine.room():
            due.append(waiting.popleft()[1])
        for result in [*engine.join(due), *engine.step()]:
            if isinstance(result, Failure):
                raise result.error
            due_s, request = known[result.id]
            assert result.output["tokens"] == request.params["max_new_tokens"], result
            latencies_s.append(time.perf_counter() - started - due_s)
    return latencies_s


@torch.inference_mode()
def generate(model, tokenizer, requests, batch_size):
    """Static batches, each of which runs as far as its longest request."""
    for start in range(0, len(requests), batch_size):
        batch = requests[start : start + batch_size]
        params = max((it.params for it in batch), key=lambda it: it["max_new_tokens"])
        ids = tokenizer([it.input for it in batch], return_tensors="pt").input_ids.to(model.device)
        rows = model.generate(ids, attention_mask=torch.ones_like(ids), **params)
        tokenizer.batch_decode(rows.tolist())


def compare_rates(model, tokenizer, engines, requests, args):
    """Requests per second by contender. They take turns, and the first round only warms up."""
    rates = {name: [] for name in ("generate", *engines)}
    for _ in range(1 + args.runs):
        for name, measured in rates.items():
            started = time.perf_counter()
            if name in engines:
                serve(engines[name], requests, [0] * len(requests))
            else:
                generate(model, tokenizer, requests, args.batch_size)
            measured.append(len(requests) / (time.perf_counter() - started))
    return {name: measured[1:] for name, measured in rates.items()}


def open_loop(engine, requests):
    """Sorted latencies under Poisson arrivals, after a warm-up on a quarter of them."""
    rng = random.Random(0)
    arrivals_s = list(accumulate(rng.expovariate(OPEN_LOOP_RATE) for _ in requests))
    quarter = len(requests) // 4
    serve(engine, requests[:quarter], arrivals_s[:quarter])
    return sorted(serve(engine, requests, arrivals_s))


def measure(folder, model_name, args):
    """Prints the figures, and yields whether each target was met by the last engine."""
    make_config, shape, model_class, runtime = MODELS[model_name]
    config = make_config(*(TINY if args.shape == "tiny" else shape))
    vocabulary = config.vocab_size
    save_checkpoint(folder, args.device, config, model_class)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = model_class.from_pretrained(folder, dtype=torch.bfloat16).to(args.device)
    variants = {"eager": {}} | ({"graphs": {"cuda_graphs": True}} if args.device == "cuda" else {})
    engines = {
        name: runtime.load(Setup(folder, args.device, "bfloat16", args.batch_size, options))
        for name, options in variants.items()
    }
    for search, beams in SEARCHES.items():
        print(f"{model_name}, {search}, {INPUT_TOKENS} tokens in, {MIXED_NEW_TOKENS[0]} to "
              f"{MIXED_NEW_TOKENS[1]} out, {args.batch_size} at a time:")  # fmt: skip
        requests = make_requests(args.requests, vocabulary, beams, *MIXED_NEW_TOKENS)
        rates = compare_rates(model, tokenizer, engines, requests, args)
        for name, measured in rates.items():
            middle = statistics.median(measured)
            ratio = middle / statistics.median(rates["generate"])
            spread = f"{min(measured):.1f} to {max(measured):.1f}"
            print(f"       {name}: {middle:.1f} req/s ({spread}), {ratio:.2f}x")
        yield verdict(f"{name} at least {TARGET_RATIO}x generate", ratio >= TARGET_RATIO)

        print(
            f"{model_name}, {search}, {OPEN_LOOP_NEW_TOKENS} out, {OPEN_LOOP_RATE} req/s offered:"
        )
        count, length = round(OPEN_LOOP_RATE * args.seconds), OPEN_LOOP_NEW_TOKENS
        requests = make_requests(count, vocabulary, beams, length, length)
        for name, engine in engines.items():
            latencies_s = open_loop(engine, requests)
            p50_s, p99_s = (latencies_s[math.ceil(share * count) - 1] for share in (0.5, 0.99))
            print(f"       {name}: p50 {1000 * p50_s:.0f} ms, p99 {1000 * p99_s:.0f} ms")
        yield verdict(f"{name} p99 under {1000 * TARGET_P99_S:.0f} ms", p99_s < TARGET_P99_S)


def verdict(target, is_met):
    print(f"{'met   ' if is_met else 'MISSED'} {target}", flush=True)
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=["large", "tiny"], default="large")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS, help="default: all")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--requests", type=int, default=256, help="in one run for throughput")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="of the open loop")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try the script anyway: --device cpu --shape tiny")

    device_name = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(
        f"{device_name}; {args.shape} shape, bfloat16; "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    transformers.logging.disable_progress_bar()
    met = []
    for name in args.model:
        with tempfile.TemporaryDirectory() as folder:
            met += measure(Path(folder), name, args)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
