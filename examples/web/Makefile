# Exports Silero VAD for WebAssembly, and puts it in build/ beside a page that runs it.
#
#     pip install ziglang
#     make serve MODEL=path/to/silero_vad.onnx
#
# Then open http://127.0.0.1:8000. Without `serve`, it only builds, and any web server can serve the folder.

FUSEDRNN ?= fusedrnn
PYTHON ?= python3
# LLVM's own wasm-ld takes the same options.
WASM_LD ?= $(PYTHON) -m ziglang wasm-ld
BUILD = build
PORT = 8000

EXPORTS = vad_state_size vad_reset vad_step __heap_base

all: $(BUILD)/vad.wasm $(BUILD)/index.html $(BUILD)/vad.js

serve: all
	$(PYTHON) -m http.server $(PORT) --bind 127.0.0.1 --directory $(BUILD)

$(BUILD)/vad.wasm: $(BUILD)/vad.o
	$(WASM_LD) --no-entry $(addprefix --export=,$(EXPORTS)) $< -o $@

# The functions take their prefix from the name of the output.
$(BUILD)/vad.o: $(BUILD)/settings
	$(FUSEDRNN) export "$(MODEL)" --output $(BUILD)/vad --target wasm32 \
		--shape input=1,576 --shape state=2,1,128 --value sr=16000 --state state=stateN

$(BUILD)/index.html $(BUILD)/vad.js: $(BUILD)/%: % | $(BUILD)/settings
	cp $< $@

# This file is rewritten only when the model changes, so that a change causes a new export.
$(BUILD)/settings: FORCE
	@test -f "$(MODEL)" || { echo "MODEL must be the path of silero_vad.onnx, got '$(MODEL)'" >&2; exit 1; }
	@mkdir -p $(BUILD)
	@now="$$(cksum < "$(MODEL)")"; test "$$now" = "$$(cat $@ 2>/dev/null)" || echo "$$now" > $@

.PHONY: all serve FORCE
