/* Reads and writes WAV files of 16-bit PCM at 16 kHz. A function that fails prints why, and returns false. */
#ifndef WAV_H
#define WAV_H

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    float *samples; /* one channel, from -1 to 1 */
    size_t length;
} Audio;

/* Reads the mean of the file's channels into an empty Audio. The caller frees its samples, even after a failure. */
bool wav_read(const char *path, Audio *audio);

/* Checks that writing to `output` would replace neither the input nor anything but a regular file. */
bool wav_check_output(const char *output, const char *input);

/* Writes one channel. The file gets its name only once it is whole. */
bool wav_write(const char *path, Audio audio);

/* Prints an error on one line, formatted as by printf, and returns false. */
bool fail(const char *format, ...);

#endif
