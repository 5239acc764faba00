"""The compiler of whole models at fixed shapes. It knows no ONNX. Start at `ir.py`, and then `compiler.py`."""
