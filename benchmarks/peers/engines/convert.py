"""Write a workload's model in a peer's format: `convert FORMAT WORKLOAD FOLDER`.

It runs in that peer's environment. `conversions` calls it, and keeps the results.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.workloads import WORKLOADS

ONNX_OPSET = 17


def to_ctranslate2(workload, folder):
    """In float32, which CTranslate2 quantizes as it loads."""
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(workload.source).convert(str(folder / "model"))
    if workload.runtime == "seq2seq":
        transformers.GenerationConfig.from_pretrained(workload.source).save_pretrained(folder)


def to_onnx(workload, folder):
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    # ONNX Runtime finds the attention to fuse only in its plain form.
    model = transformers.AutoModel.from_pretrained(workload.source, attn_implementation="eager")
    file, config = folder / "float32.onnx", model.config
    _export(model, file)
    fused = optimize_model(str(file), "bert", config.num_attention_heads, config.hidden_size)
    if len(fused.get_nodes_by_op_type("Attention")) != config.num_hidden_layers:
        sys.exit(f"ONNX Runtime did not fuse the attention of {workload.source}.")
    fused.change_graph_inputs_to_int32()
    fused.save_model_to_file(str(file))
    quantize_dynamic(
        file,
        folder / "int8.onnx",
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        extra_options={"DefaultTensorType": TensorProto.FLOAT},
    )


class _LastHiddenState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def _export(model, file):
    inputs, output = ["input_ids", "attention_mask"], "vectors"
    # The example has padding, or the trace would leave the mask out.
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    torch.onnx.export(
        _LastHiddenState(model).eval(),
        (torch.ones_like(mask), mask),
        file,
        input_names=inputs,
        output_names=[output],
        dynamic_axes={name: {0: "rows", 1: "tokens"} for name in [*inputs, output]},
        opset_version=ONNX_OPSET,
        dynamo=False,
    )


def _save_head(source, folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    head = {name: it.numpy() for name, it in model.state_dict().items() if "classifier" in name}
    np.savez(folder / "head.npz", **head)
    labels = [label for _, label in sorted(model.config.id2label.items())]
    (folder / "labels.json").write_text(json.dumps(labels))


if __name__ == "__main__":
    convert = {"ctranslate2": to_ctranslate2, "onnx": to_onnx}[sys.argv[1]]
    workload, folder = WORKLOADS[sys.argv[2]], Path(sys.argv[3])
    convert(workload, folder)
    transformers.AutoTokenizer.from_pretrained(workload.source).save_pretrained(folder)
    if workload.runtime == "text-classification":
        _save_head(workload.source, folder)
