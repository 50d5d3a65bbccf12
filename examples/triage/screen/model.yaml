runtime: onnx
source: model.onnx
