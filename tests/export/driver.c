/* Calls an exported library as a file tells it to, and checks the header's promises on the way.
 *
 * Each call in the file has a word for its steps (or ONE_STEP), one that says whether its first output is written over
 * its first input, one for the bytes of each argument, and then its inputs. The outputs go to a second file.
 * toolchains.py defines INPUTS, ARGUMENTS and CALL.
 */
#include <fenv.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define ONE_STEP 0xFFFFFFFF
#define MARGIN 128
#define NAN_BYTE 0xFF
#define PAINT 0xA5
#define PAINTED_BYTES (MODEL_STACK_BYTES + 8192)
#define LIBC_STACK_BYTES 64

#define REQUIRE(test) ((test) ? (void)0 : (fprintf(stderr, "failed: %s\n", #test), exit(1)))

/* Memory of exactly that size, between margins that may not be written and that spoil a result if they are read. */
typedef struct {
    unsigned char *whole, *data;
    size_t size;
} Buffer;

static Buffer allocated(size_t size, size_t offset) {
    Buffer buffer = {malloc(size + offset + 2 * MARGIN), NULL, size};
    memset(buffer.whole, NAN_BYTE, size + offset + 2 * MARGIN);
    buffer.data = buffer.whole + MARGIN + offset;
    return buffer;
}

static void release(Buffer buffer) {
    for (int n = 0; n < MARGIN; n++) REQUIRE(buffer.data[-1 - n] == NAN_BYTE && buffer.data[buffer.size + n] == NAN_BYTE);
    free(buffer.whole);
}

static volatile uintptr_t painted;

__attribute__((noinline)) static void paint_stack(void) {
    volatile unsigned char bytes[PAINTED_BYTES];
    for (size_t n = 0; n < PAINTED_BYTES; n++) bytes[n] = PAINT;
    painted = (uintptr_t)bytes;
}

/* Returns the bytes of stack that the call used. */
__attribute__((noinline)) static size_t call(void *state, uint32_t steps, void **a) {
    size_t untouched = 0;
    paint_stack();
    CALL;
    while (untouched < PAINTED_BYTES && ((volatile unsigned char *)painted)[untouched] == PAINT) untouched++;
    return PAINTED_BYTES - untouched;
}

static void checked_call(void *state, uint32_t steps, void **arguments) {
    volatile float tiny = 1e-30f;
#ifdef FE_UPWARD
    fesetround(FE_UPWARD);
    feclearexcept(FE_ALL_EXCEPT);
#endif
    REQUIRE(call(state, steps, arguments) <= MODEL_STACK_BYTES + LIBC_STACK_BYTES);
#ifdef FE_UPWARD
    REQUIRE(!fetestexcept(FE_ALL_EXCEPT) && fegetround() == FE_UPWARD);
    fesetround(FE_TONEAREST);
#endif
    tiny *= 1e-10f;
    REQUIRE(tiny > 0); /* denormals are not left flushed */
}

int main(int count, char **paths) {
    FILE *calls = fopen(paths[1], "rb"), *results = fopen(paths[count - 1], "wb");
    uint32_t words[2 + ARGUMENTS], *sizes = words + 2;
    if (!model_supported()) return 77;
    REQUIRE(calls && results && model_state_size() == MODEL_STATE_BYTES);
    Buffer state = allocated(MODEL_STATE_BYTES, 0);
    model_reset(state.data);

    for (size_t number = 0; fread(words, sizeof words, 1, calls); number++) {
        Buffer buffers[ARGUMENTS], moved = allocated(MODEL_STATE_BYTES, number / 2 * 37 % 64);
        void *arguments[ARGUMENTS];
        memcpy(moved.data, state.data, state.size);
        release(state);
        state = moved;
        for (int n = 0; n < ARGUMENTS; n++) {
            buffers[n] = allocated(sizes[n], (number + n) % 8 * sizeof(double));
            arguments[n] = buffers[words[1] && n == INPUTS ? 0 : n].data;
            REQUIRE(n >= INPUTS || fread(arguments[n], 1, sizes[n], calls) == sizes[n]);
        }
        checked_call(state.data, words[0], arguments);
        for (int n = INPUTS; n < ARGUMENTS; n++) fwrite(arguments[n], 1, sizes[n], results);
        for (int n = 0; n < ARGUMENTS; n++) release(buffers[n]);
    }
    release(state);
    return fclose(results);
}
