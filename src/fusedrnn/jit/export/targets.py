"""The targets that an object file can be made for. Each is a level of an architecture, on an operating system."""

from fusedrnn.jit.targets import TARGETS, host_target

_V3 = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe"
_V4 = f"{_V3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
_X86_LEVELS = {
    "x86_64": TARGETS["plain"],
    "x86_64-avx2": TARGETS["avx2"]._replace(cpu="x86-64-v3", features=_V3),
    "x86_64-avx512": TARGETS["avx512"]._replace(cpu="x86-64-v4", features=_V4),
    "x86_64-avx512vnni": TARGETS["avx512"]._replace(cpu="x86-64-v4", features=f"{_V4},+avx512vnni"),
}
_X86_SYSTEMS = {"linux": "unknown-linux-gnu", "windows": "w64-windows-gnu", "macos": "apple-macosx10.13.0"}
_AARCH64 = TARGETS["neon"]._replace(cpu="generic", features="+neon")

# Within an architecture and a system, each level comes after those that it includes.
EXPORT_TARGETS = {
    f"{level}-{system}": target._replace(triple=f"x86_64-{rest}")
    for system, rest in _X86_SYSTEMS.items()
    for level, target in _X86_LEVELS.items()
} | {
    "aarch64-linux": _AARCH64,
    "aarch64-dotprod-linux": _AARCH64._replace(features="+neon,+dotprod"),
    "aarch64-windows": _AARCH64._replace(triple="aarch64-w64-windows-gnu"),
    "aarch64-macos": _AARCH64._replace(triple="arm64-apple-macosx11.0.0", cpu="apple-m1", features="+neon,+dotprod"),
    # Neither of these has a fused multiply-add, so they are tiled like baseline x86-64.
    "armv7-linux": TARGETS["plain"]._replace(triple="armv7-unknown-linux-gnueabihf", cpu="generic", features="+neon"),
    "wasm32": TARGETS["plain"]._replace(
        triple="wasm32-unknown-unknown", cpu="generic", features="+simd128,+bulk-memory"
    ),
}


def host_export_target() -> str:
    """The name of the highest level that this CPU can run."""
    host = host_target()
    has_one_level = host.architecture == "aarch64" and host.system != "linux"
    names = [
        name
        for name, target in EXPORT_TARGETS.items()
        if (target.architecture, target.system) == (host.architecture, host.system)
        and (has_one_level or set(target.enabled) <= set(host.enabled))
    ]
    if not names:
        raise ValueError(f"target must be one of {', '.join(EXPORT_TARGETS)}, since {host.triple} is none of them")
    return names[-1]
