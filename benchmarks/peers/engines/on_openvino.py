from collections import deque

import numpy as np
import openvino
import openvino_genai as genai
from transformers import AutoTokenizer

from benchmarks.peers.engines import serve, settings
from benchmarks.workloads import WORKLOADS

BATCHED_TOKENS = 512
CACHE_GIB = 1
PRECISIONS = {
    "float32": {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    },
    # OpenVINO then computes in bfloat16 if the CPU can, and keeps its cache in 8 bits.
    "default": {},
}


def load_pipeline(given):
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = BATCHED_TOKENS
    scheduler.cache_size = CACHE_GIB
    properties = {"INFERENCE_NUM_THREADS": given.threads, **PRECISIONS[given.precision]}
    return genai.ContinuousBatchingPipeline(given.file("F16.gguf"), scheduler, "CPU", properties)


def chat_model():
    pipeline = load_pipeline(settings())
    words = AutoTokenizer.from_pretrained(WORKLOADS[settings().workload].source)

    def start(number, request):
        prompt = words.apply_chat_template(request["input"]["messages"], add_generation_prompt=True)
        config = genai.GenerationConfig(stop_token_ids={words.eos_token_id}, **request["params"])
        return pipeline.add_request(number, openvino.Tensor(np.array([prompt.input_ids])), config)

    def output(handle):
        tokens = handle.read_all()[0].generated_ids
        return {"text": words.decode(tokens, skip_special_tokens=True), "tokens": len(tokens)}

    def run(requests, clients):
        waiting, running, outputs = deque(enumerate(requests)), {}, [None] * len(requests)
        while waiting or running:
            while waiting and len(running) < clients:
                number, request = waiting.popleft()
                running[number] = start(number, request)
            pipeline.step()
            for number, handle in list(running.items()):
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    outputs[number] = output(running.pop(number))
        return outputs

    return run


if __name__ == "__main__":
    serve(chat_model())
