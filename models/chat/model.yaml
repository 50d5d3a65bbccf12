# A small chat model. Its 270 MB of weights are downloaded at its first job.
runtime: text-generation
source: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: int16
preload: false
examples:
  - messages: [{role: user, content: "What is the capital of France?"}]
