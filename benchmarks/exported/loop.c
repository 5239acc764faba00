/* Calls a model in a loop for exported.py, which writes step.h and describes the protocol. */

#include <stdio.h>
#include <time.h>

#include "step.h"

static _Alignas(64) float feeds[CALLS][INPUT_LENGTH], results[CALLS][OUTPUT_LENGTH];

static void step(const float *inputs, float *outputs) { STEP; }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(void) {
    FILE *inputs = fopen("inputs.bin", "rb"), *outputs = fopen("outputs.bin", "wb");
    if (!inputs || !outputs || !fread(feeds, sizeof feeds, 1, inputs)) return 1;
    RESET;
    for (int call = 0; call < CALLS; call++) step(feeds[call], results[call]);
    if (!fwrite(results, sizeof results, 1, outputs) || fclose(outputs)) return 1;

    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    for (long steps, call = 0; scanf("%ld", &steps) == 1;) {
        double start = now();
        while (steps--) step(feeds[call++ % CALLS], results[0]);
        printf("%.9f\n", now() - start);
    }
    return 0;
}
