"""A tiny chat checkpoint whose weights are set so that it answers anything with one sentence."""

from itertools import pairwise

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORDS = ["The", " capital", " of", " France", " is", " Paris"]
END, FIRST_WORD = 256, 257
"""The ids below them are the bytes."""

_WIDTH = 272


def save_reciter(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({it: id for id, it in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<|end|>")
    tokenizer.add_tokens(WORDS)
    tokenizer.chat_template = "{% for it in messages %}{{ it.content ~ '\\n' }}{% endfor %}"
    tokenizer.save_pretrained(folder)

    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 16}
    config = transformers.LlamaConfig(
        vocab_size=_WIDTH,
        hidden_size=_WIDTH,
        intermediate_size=16,
        max_position_embeddings=2**15,
        eos_token_id=END,
        initializer_range=0.001,
        **shape,
    )
    model = transformers.LlamaForCausalLM(config)
    # With one-hot embeddings and a layer that adds next to nothing, the head is a table of which
    # token follows which. Any token that is not in the sentence is followed by its first word.
    scores = torch.zeros(_WIDTH, _WIDTH)
    scores[FIRST_WORD] = 5
    for token, next_token in pairwise([*tokenizer.encode("".join(WORDS) + "."), END]):
        scores[next_token, token] = 10
    with torch.no_grad():
        model.get_input_embeddings().weight.copy_(torch.eye(_WIDTH))
        model.lm_head.weight.copy_(scores / _WIDTH**0.5)
    model.save_pretrained(folder)
