"""The normaliser, the networks, the trained Policy and its ONNX export."""
