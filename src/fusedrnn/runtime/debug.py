"""FUSEDRNN_DEBUG: 1 logs plans and compilations on standard error, and 2 also dumps IR and assembly."""

import os
import sys

LOG, DUMP = 1, 2


def level() -> int:
    text = os.environ.get("FUSEDRNN_DEBUG", "").strip() or "0"
    if text not in ("0", "1", "2"):
        raise ValueError(f"FUSEDRNN_DEBUG must be 0, 1 (log) or 2 (log, and dump IR and assembly), got {text!r}")
    return int(text)


def log(message: str) -> None:
    if level() >= LOG:
        print(f"fusedrnn: {message}", file=sys.stderr)
