"""What an ONNX model would gain: each recurrent node alone, and the whole, beside ONNX Runtime."""
