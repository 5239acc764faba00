"""The generated code, and the plans that drive it. Start at `forward.py`."""
