"""Intel's oneDNN, through its C API. The library is loaded when a layer first asks for it."""
