"""llama.cpp's server on loopback, with a tiny random model that is made on the spot."""

import shutil
import string
import sys
from pathlib import Path

import gguf
import httpx
import numpy as np

from tests.harness import eventually, free_port

PROGRAM = shutil.which("llama-server", path=Path(sys.prefix, "llama.cpp", "bin")) or shutil.which(
    "llama-server"
)
KEY = "key-of-the-test"
CONTEXT = 32768

_WIDTH, _HEADS = 32, 2
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_SPECIAL = ["<unk>", "<s>", "</s>"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_LETTERS = ["▁", *string.ascii_lowercase, *"éß語"]


def save_gguf(path):
    """A Llama that writes only letters, and never ends by itself."""
    vocabulary, random = [*_SPECIAL, *_BYTES, *_LETTERS], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(vocabulary)
    writer.add_token_scores([0.0] * len(vocabulary))
    kinds = gguf.TokenType
    special = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL]
    writer.add_token_types(special + [kinds.BYTE] * 256 + [kinds.NORMAL] * len(_LETTERS))
    writer.add_chat_template(_TEMPLATE)

    def weights(rows, scale):
        return random.normal(0, scale, (rows, _WIDTH)).astype(np.float32)

    output = weights(len(vocabulary), 1)
    output[: -len(_LETTERS)] = 0
    writer.add_tensor("token_embd.weight", weights(len(vocabulary), 1))
    writer.add_tensor("output.weight", output)
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{norm}.weight", np.ones(_WIDTH, np.float32))
    for layer in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{layer}.weight", weights(_WIDTH, 0.3))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def start_llama(stack, model, *options):
    """The process has `url`, and an `api` that asks it directly."""
    port = free_port()
    listen = ["--offline", "--host", "127.0.0.1", "--port", port, "--api-key", KEY]
    server = stack.start(
        "llama", [PROGRAM, "--model", model, "--threads", 1, "--poll", 0, *listen, *options]
    )
    server.url = f"http://127.0.0.1:{port}"
    headers = {"Authorization": f"Bearer {KEY}"}
    server.api = httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60)
    eventually(lambda: server.api.get("/health").status_code == 200)
    return server
