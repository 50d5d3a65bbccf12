import numpy as np
import onnxruntime

from benchmarks.peers.engines import heads, in_batches, serve, settings, tokenizer


def encoder():
    given, words, head = settings(), tokenizer(), heads.load()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = given.threads
    file = given.file(f"{given.precision}.onnx")
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def predict(requests):
        rows = [words.encode(request["input"]).ids for request in requests]
        tokens, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int32)
        for number, row in enumerate(rows):
            tokens[number, : len(row)], mask[number, : len(row)] = row, 1
        (vectors,) = session.run(None, {"input_ids": tokens, "attention_mask": mask})
        return [head(padded[: len(row)]) for padded, row in zip(vectors, rows, strict=True)]

    return predict


if __name__ == "__main__":
    serve(in_batches(encoder()))
