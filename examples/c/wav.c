/* A WAV file is a 12-byte header and then chunks. A chunk is a 4-byte name, a 4-byte size, its contents, and a byte of
 * padding if the size is odd. The "fmt " chunk describes the samples, and the "data" chunk holds them.
 */
#define _XOPEN_SOURCE 700 /* for the POSIX functions that replace a file safely */

#include "wav.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define RATE 16000
#define FORMAT_PCM 1
#define FORMAT_EXTENSIBLE 0xFFFE
/* A program that writes to a pipe cannot go back to fill in the sizes. It leaves 0, or a number at least this large. */
#define UNKNOWN_SIZE 0x7FFF0000
#define ADVICE "convert it with `ffmpeg -i INPUT -ar 16000 -ac 1 out.wav`"

bool fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("denoise: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    return false;
}

/* Numbers are little-endian. After a read beyond the end, the result means nothing and feof is true. */
static uint32_t read_number(FILE *file, int bytes) {
    uint32_t number = 0;
    for (int i = 0; i < bytes; i++) number |= (uint32_t)(getc(file) & 0xFF) << 8 * i;
    return number;
}

static void write_number(FILE *file, uint32_t number, int bytes) {
    for (int i = 0; i < bytes; i++) putc(number >> 8 * i & 0xFF, file);
}

/* Reads instead of seeking, so that the input may be a pipe. */
static void skip(FILE *file, uint64_t bytes) {
    while (bytes > 0 && getc(file) != EOF) bytes--;
}

static bool ended(FILE *file) { return feof(file) || ferror(file); }

static bool fail_to_read(FILE *file, const char *path, const char *otherwise) {
    return ferror(file) ? fail("cannot read %s: %s", path, strerror(errno)) : fail("%s %s", path, otherwise);
}

static bool read_format(FILE *file, const char *path, uint32_t size, unsigned *channels) {
    if (size < 16) return fail("%s has a damaged format chunk", path);
    unsigned format = read_number(file, 2);
    *channels = read_number(file, 2);
    unsigned long rate = read_number(file, 4);
    skip(file, 6); /* the bytes per second and per sample, which follow from the rest */
    unsigned bits = read_number(file, 2);
    uint32_t rest = size - 16;
    if (format == FORMAT_EXTENSIBLE && size >= 40) {
        skip(file, 8);
        format = read_number(file, 2); /* the real format is the start of a GUID */
        rest -= 10;
    }
    skip(file, (uint64_t)rest + size % 2);

    if (ended(file)) return fail_to_read(file, path, "is cut off");
    if (*channels == 0) return fail("%s has a damaged format chunk", path);
    if (format != FORMAT_PCM) return fail("%s must be integer PCM, and has format %u: " ADVICE, path, format);
    if (bits != 16 || rate != RATE)
        return fail("%s must have 16 bits at %d Hz, and has %u at %lu: " ADVICE, path, RATE, bits, rate);
    return true;
}

/* Memory grows with the samples that really arrive, since the size in the file may be wrong. */
static bool read_samples(FILE *file, const char *path, unsigned channels, size_t length, bool streamed, Audio *audio) {
    size_t capacity = 0;
    while (streamed || audio->length < length) {
        float sum = 0;
        for (unsigned channel = 0; channel < channels; channel++) {
            long sample = (long)read_number(file, 2);
            sum += (float)(sample < 32768 ? sample : sample - 65536);
        }
        if (ended(file)) return (streamed && !ferror(file)) || fail_to_read(file, path, "is cut off");
        if (audio->length == capacity) {
            capacity = 2 * capacity + RATE;
            bool fits = capacity <= SIZE_MAX / sizeof(float);
            float *larger = fits ? realloc(audio->samples, capacity * sizeof(float)) : NULL;
            if (!larger) return fail("there is not enough memory for %s", path);
            audio->samples = larger;
        }
        audio->samples[audio->length++] = sum / (float)channels / 32768;
    }
    return true;
}

static bool read_chunks(FILE *file, const char *path, Audio *audio) {
    char name[4];
    bool is_riff = fread(name, 4, 1, file) && memcmp(name, "RIFF", 4) == 0;
    uint32_t riff_size = read_number(file, 4); /* the bytes that follow this number */
    if (!is_riff || !fread(name, 4, 1, file) || memcmp(name, "WAVE", 4) != 0)
        return fail_to_read(file, path, "is not a WAV file: " ADVICE);

    unsigned channels = 0;
    uint64_t position = 4; /* counted like riff_size */
    while (fread(name, 4, 1, file)) {
        uint32_t size = read_number(file, 4);
        if (ended(file)) break;
        uint64_t padded = (uint64_t)size + size % 2;
        position += 8 + padded;
        if (memcmp(name, "data", 4) == 0) {
            if (channels == 0) return fail("%s has no format chunk before its samples", path);
            /* A size of 0 is true if the header says that other chunks follow. */
            bool chunks_follow = position < riff_size && riff_size < UNKNOWN_SIZE;
            bool streamed = size >= UNKNOWN_SIZE || (size == 0 && !chunks_follow);
            return read_samples(file, path, channels, size / (2 * channels), streamed, audio);
        }
        if (memcmp(name, "fmt ", 4) != 0) skip(file, padded);
        else if (!read_format(file, path, size, &channels)) return false;
    }
    return fail_to_read(file, path, "is cut off");
}

bool wav_read(const char *path, Audio *audio) {
    FILE *file = fopen(path, "rb");
    if (!file) return fail("cannot read %s: %s", path, strerror(errno));
    bool done = read_chunks(file, path, audio);
    fclose(file);
    return done;
}

bool wav_check_output(const char *output, const char *input) {
    struct stat out, in;
    if (stat(output, &out) != 0) return true; /* it is new, or wav_write will say what is wrong */
    if (!S_ISREG(out.st_mode)) return fail("the output must be a regular file, and %s is not one", output);
    if (stat(input, &in) == 0 && in.st_dev == out.st_dev && in.st_ino == out.st_ino)
        return fail("the output %s is the input: choose another name", output);
    return true;
}

static void write_chunks(FILE *file, Audio audio) {
    uint32_t size = (uint32_t)(2 * audio.length);
    fputs("RIFF", file);
    write_number(file, 36 + size, 4);
    fputs("WAVEfmt ", file);
    write_number(file, 16, 4); /* the size of the chunk */
    write_number(file, FORMAT_PCM, 2);
    write_number(file, 1, 2); /* channels */
    write_number(file, RATE, 4);
    write_number(file, 2 * RATE, 4); /* bytes per second */
    write_number(file, 2, 2);        /* bytes per sample */
    write_number(file, 16, 2);       /* bits per sample */
    fputs("data", file);
    write_number(file, size, 4);
    for (size_t i = 0; i < audio.length; i++)
        write_number(file, (uint32_t)lrintf(fminf(fmaxf(audio.samples[i] * 32768, -32768), 32767)), 2);
}

/* Writes a new file named `partial`, and renames it to `path`. After a failure, errno says why. */
static bool write_and_rename(const char *partial, const char *path, Audio audio) {
    FILE *file = fopen(partial, "wbx"); /* "x" never opens a file that exists */
    if (!file) return false;
    write_chunks(file, audio);
    bool whole = !ferror(file) && fflush(file) == 0 && fsync(fileno(file)) == 0;
    if (fclose(file) == 0 && whole && rename(partial, path) == 0) return true;
    int reason = errno;
    remove(partial);
    errno = reason;
    return false;
}

bool wav_write(const char *path, Audio audio) {
    if (audio.length > (UINT32_MAX - 36) / 2) return fail("the audio is too long for a WAV file");
    char *resolved = realpath(path, NULL); /* a link stays, and the file that it names is replaced */
    const char *destination = resolved ? resolved : path;
    char *partial = malloc(strlen(destination) + 32);
    if (partial) sprintf(partial, "%s.%ld.partial", destination, (long)getpid());
    bool done = partial && write_and_rename(partial, destination, audio);
    if (!done) fail("cannot write %s: %s", path, strerror(errno));
    free(partial);
    free(resolved);
    return done;
}
