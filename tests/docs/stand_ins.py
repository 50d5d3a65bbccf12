"""Models that take and give what the manual's do, without importing torch."""

from celeriac import InvalidInput, Model, current_jobs


class Generator(Model):
    def predict(self, inputs, params):
        for job, input in zip(current_jobs(), inputs, strict=True):
            if not isinstance(input, str) and "messages" not in input:
                raise InvalidInput("Send a string or messages.")
            job.emit("It is ")
            job.emit("so.")
        return [{"text": "It is so.", "tokens": 4, "finish_reason": "stop"} for _ in inputs]


class Embedder(Model):
    def predict(self, inputs, params):
        return [[0.6, 0.8] if isinstance(it, str) else [[0.6, 0.8]] * len(it) for it in inputs]


class Classifier(Model):
    def predict(self, inputs, params):
        return [{"label": "POSITIVE", "score": 0.995} for _ in inputs]


class Reranker(Model):
    def predict(self, inputs, params):
        return [[{"index": len(it["documents"]) - 1, "score": 0.9}] for it in inputs]


class Transcriber(Model):
    def predict(self, inputs, params):
        return [
            {"text": path.read_text(), "language": "en", "duration_s": 1.0, "segments": []}
            for path in inputs
        ]


NAMES = {
    Generator: ["summarizer", "pegasus", "chat", "SmolLM2-135M-Instruct"],
    Embedder: ["embedder"],
    Classifier: ["sentiment", "screen", "detail", "vit-base-patch16-224"],
    Reranker: ["reranker", "ms-marco-MiniLM-L6-v2"],
    Transcriber: ["whisper", "whisper-tiny"],
}
