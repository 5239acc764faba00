# Exports GTCRN as a header and an object file, and links them into a program that denoises WAV files.
#
#     make MODEL=path/to/gtcrn_simple.onnx
#     build/denoise noisy.wav clean.wav
#     make memcheck MODEL=path/to/gtcrn_simple.onnx WAV=noisy.wav

FUSEDRNN ?= fusedrnn
BUILD = build
# The target is this CPU unless you name one, such as x86_64-avx2-linux. For another system, set CC too.
TARGET =
CFLAGS ?= -O2 -g -Wall -Wextra -pedantic

$(BUILD)/denoise: denoise.c wav.c wav.h $(BUILD)/gtcrn.o
	$(CC) -std=c99 $(CFLAGS) -I$(BUILD) denoise.c wav.c $(BUILD)/gtcrn.o $(LDFLAGS) -lm -o $@

# This writes gtcrn.h too. The functions take their prefix from the name of the output.
$(BUILD)/gtcrn.o: $(BUILD)/settings
	$(FUSEDRNN) export "$(MODEL)" --output $(BUILD)/gtcrn $(if $(TARGET),--target $(TARGET)) \
		--state conv_cache=conv_cache_out --state tra_cache=tra_cache_out --state inter_cache=inter_cache_out

# This file is rewritten only when the model or the target changes, so that either change causes a new export.
$(BUILD)/settings: FORCE
	@test -f "$(MODEL)" || { echo "MODEL must be the path of gtcrn_simple.onnx, got '$(MODEL)'" >&2; exit 1; }
	@mkdir -p $(BUILD)
	@now="$$(cksum < "$(MODEL)") $(TARGET)"; test "$$now" = "$$(cat $@ 2>/dev/null)" || echo "$$now" > $@

# Valgrind has no AVX-512, so on x86-64 it gets a build of its own, for AVX2.
MEMCHECK_TARGET = $(if $(filter x86_64,$(shell uname -m)),x86_64-avx2-linux)

memcheck:
	@test -f "$(WAV)" || { echo "WAV must be the path of a WAV file, got '$(WAV)'" >&2; exit 1; }
	$(MAKE) BUILD=$(BUILD)/memcheck TARGET=$(MEMCHECK_TARGET)
	valgrind --leak-check=full --errors-for-leak-kinds=all --error-exitcode=99 \
		$(BUILD)/memcheck/denoise "$(WAV)" $(BUILD)/memcheck/clean.wav

.PHONY: memcheck FORCE
