/* Removes the noise from speech in a WAV file, by GTCRN (https://github.com/Xiaobin-Rong/gtcrn).
 *
 *     make MODEL=path/to/gtcrn_simple.onnx
 *     build/denoise noisy.wav clean.wav
 *
 * The model takes the spectrum of one window every 16 ms. `fusedrnn export` writes gtcrn.h and gtcrn.o, which hold
 * its code and its weights, so the program needs neither Python nor the ONNX file when it runs.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gtcrn.h"
#include "wav.h"

#define PI 3.14159265358979323846
#define HOP 256          /* the new samples in each frame */
#define WINDOW (2 * HOP) /* a frame is the previous hop and the new one */
#define BINS (HOP + 1)   /* the frequencies from 0 to 8 kHz */

#if GTCRN_IN_MIX_LENGTH != 2 * BINS || GTCRN_OUT_ENH_LENGTH != 2 * BINS
#error "The model is not the streaming GTCRN, which takes and returns 257 complex numbers."
#endif

static float window[WINDOW], cosines[WINDOW / 2], sines[WINDOW / 2];

static void fill_tables(void) {
    /* This is the root of a Hann window. Applied twice, its overlapping halves add up to 1. */
    for (int i = 0; i < WINDOW; i++) window[i] = (float)sin(PI * i / WINDOW);
    for (int i = 0; i < WINDOW / 2; i++) {
        cosines[i] = (float)cos(2 * PI * i / WINDOW);
        sines[i] = (float)sin(2 * PI * i / WINDOW);
    }
}

/* Computes the FFT of n complex numbers that lie `stride` apart. Each is a real part and then an imaginary part. */
static void fft(const float *in, float *out, int n, int stride) {
    if (n == 1) {
        out[0] = in[0];
        out[1] = in[1];
        return;
    }
    float *even = out, *odd = out + n;
    fft(in, even, n / 2, 2 * stride);
    fft(in + 2 * stride, odd, n / 2, 2 * stride);
    for (int k = 0; k < n / 2; k++, even += 2, odd += 2) {
        float c = cosines[k * stride], s = sines[k * stride];
        float real = c * odd[0] + s * odd[1], imaginary = c * odd[1] - s * odd[0];
        odd[0] = even[0] - real;
        odd[1] = even[1] - imaginary;
        even[0] += real;
        even[1] += imaginary;
    }
}

/* Replaces one frame of samples by its denoised and windowed version. */
static void denoise_frame(void *state, float frame[WINDOW]) {
    float signal[2 * WINDOW] = {0}, spectrum[2 * WINDOW];
    for (int i = 0; i < WINDOW; i++) signal[2 * i] = frame[i] * window[i];
    fft(signal, spectrum, WINDOW, 1);

    gtcrn_step(state, spectrum, spectrum); /* reads and writes the first BINS frequencies */

    /* The other frequencies of a real signal mirror those. A second FFT then gives the samples in reverse order. */
    for (int k = BINS; k < WINDOW; k++) {
        spectrum[2 * k] = spectrum[2 * (WINDOW - k)];
        spectrum[2 * k + 1] = -spectrum[2 * (WINDOW - k) + 1];
    }
    fft(spectrum, signal, WINDOW, 1);
    for (int i = 0; i < WINDOW; i++) frame[i] = signal[2 * ((WINDOW - i) % WINDOW)] / WINDOW * window[i];
}

/* Denoises the audio in place. A hop is finished once both of the frames that contain it have been added up. */
static bool denoise(Audio audio) {
    void *state = malloc(gtcrn_state_size());
    if (!state) return fail("there is not enough memory");
    gtcrn_reset(state);
    fill_tables();

    float previous[HOP] = {0}, overlap[HOP] = {0}, frame[WINDOW];
    for (size_t start = 0; start < audio.length + HOP; start += HOP) {
        for (size_t i = 0; i < HOP; i++) {
            frame[i] = previous[i];
            frame[HOP + i] = previous[i] = start + i < audio.length ? audio.samples[start + i] : 0;
        }
        denoise_frame(state, frame);
        if (start > 0) {
            size_t finished = start - HOP;
            for (size_t i = 0; i < HOP && finished + i < audio.length; i++)
                audio.samples[finished + i] = overlap[i] + frame[i];
        }
        memcpy(overlap, frame + HOP, sizeof overlap);
    }
    free(state);
    return true;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: denoise NOISY.wav CLEAN.wav (16-bit PCM at 16 kHz; the output has one channel)\n", stderr);
        return 2;
    }
    if (!gtcrn_supported()) {
        fail("this CPU lacks instructions that the model was exported for: build again with a lower TARGET");
        return 1;
    }
    const char *noisy = argv[1], *clean = argv[2];
    Audio audio = {NULL, 0};
    bool done = wav_check_output(clean, noisy) && wav_read(noisy, &audio) && denoise(audio) && wav_write(clean, audio);
    free(audio.samples);
    return done ? 0 : 1;
}
