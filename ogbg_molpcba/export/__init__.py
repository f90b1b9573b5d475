"""Export to ONNX. It needs the `onnx` extra."""
