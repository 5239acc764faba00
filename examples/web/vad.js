// Shows where there is speech in an audio file, by Silero VAD (https://github.com/snakers4/silero-vad).
// The Makefile builds vad.wasm, which holds the model's code and weights. Its functions are described in build/vad.h.

const RATE = 16000;
const FRAME = 512, CONTEXT = 64; // the model sees each frame after the end of the one before
const STARTS_ABOVE = 0.5, ENDS_BELOW = 0.35; // probabilities
const SHORTEST_PAUSE = 0.1, SHORTEST_SPEECH = 0.25; // seconds
const FRAMES_PER_TURN = 1000; // between turns, the browser gets time to draw and to answer the user
const PAGE_BYTES = 65536; // WebAssembly's memory grows by pages

/** Returns the model: `reset()` starts a recording, and `step()` returns the probability of speech in `input`. */
async function loadModel() {
  const response = await fetch("vad.wasm");
  if (!response.ok) throw new Error(`the server answered ${response.status} for vad.wasm`);
  const { instance } = await WebAssembly.instantiate(await response.arrayBuffer()); // it needs no imports
  const { memory, __heap_base, vad_state_size, vad_reset, vad_step } = instance.exports;

  // The module has no malloc. A pointer is an offset into its memory, which is free from __heap_base on.
  const inputAt = __heap_base.value;
  const outputAt = inputAt + 4 * (CONTEXT + FRAME);
  const stateAt = outputAt + 4;
  const missing = stateAt + vad_state_size() - memory.buffer.byteLength;
  if (missing > 0) memory.grow(Math.ceil(missing / PAGE_BYTES));

  // Growing the memory would detach these views, so they are made afterwards.
  const input = new Float32Array(memory.buffer, inputAt, CONTEXT + FRAME);
  const output = new Float32Array(memory.buffer, outputAt, 1);
  return {
    input,
    reset() {
      vad_reset(stateAt);
      input.fill(0);
    },
    step() {
      vad_step(stateAt, inputAt, outputAt);
      return output[0];
    },
  };
}

/** Returns the mean of the file's channels. The browser resamples it to the rate of the context. */
async function decode(file) {
  const bytes = await file.arrayBuffer();
  const decoded = await new OfflineAudioContext(1, 1, RATE).decodeAudioData(bytes).catch(() => {
    throw new Error("this browser finds no audio in it that it can decode. Try a WAV, MP3, FLAC or Ogg file.");
  });
  const audio = new Float32Array(decoded.length);
  for (let channel = 0; channel < decoded.numberOfChannels; channel++) {
    const samples = decoded.getChannelData(channel);
    for (let i = 0; i < audio.length; i++) audio[i] += samples[i] / decoded.numberOfChannels;
  }
  return audio;
}

/** Returns the probability of speech in each frame, and the time that the model took. */
async function speechProbabilities(model, audio) {
  const probabilities = new Float32Array(Math.ceil(audio.length / FRAME));
  let milliseconds = 0;
  model.reset();
  for (let first = 0; first < probabilities.length; first += FRAMES_PER_TURN) {
    const start = performance.now();
    for (let index = first; index < Math.min(first + FRAMES_PER_TURN, probabilities.length); index++) {
      model.input.copyWithin(0, FRAME); // the end of the previous frame becomes the context
      model.input.fill(0, CONTEXT); // the last frame may be short
      model.input.set(audio.subarray(index * FRAME, (index + 1) * FRAME), CONTEXT);
      probabilities[index] = model.step();
    }
    milliseconds += performance.now() - start;
    await new Promise((resolve) => setTimeout(resolve));
  }
  return { probabilities, milliseconds };
}

/** Returns the start and end of each stretch of speech, in seconds. */
function segmentsOf(probabilities, duration) {
  const segments = [];
  let speaking = false;
  for (const [index, probability] of probabilities.entries()) {
    speaking = probability >= (speaking ? ENDS_BELOW : STARTS_ABOVE);
    if (!speaking) continue;
    const start = (index * FRAME) / RATE, end = Math.min(((index + 1) * FRAME) / RATE, duration);
    const last = segments.at(-1);
    if (last && start - last.end < SHORTEST_PAUSE) last.end = end;
    else segments.push({ start, end });
  }
  return segments.filter(({ start, end }) => end - start >= SHORTEST_SPEECH);
}

function draw(canvas, audio, probabilities, segments) {
  const { width, height } = canvas, context = canvas.getContext("2d");
  const xOf = (sample) => (sample / audio.length) * width;
  context.clearRect(0, 0, width, height);

  context.fillStyle = "#cdeed3";
  for (const { start, end } of segments) context.fillRect(xOf(start * RATE), 0, xOf((end - start) * RATE), height);

  // Each column of the waveform is as tall as the loudest of its samples.
  const peaks = new Float32Array(width);
  for (let i = 0; i < audio.length; i++) {
    const x = Math.floor(xOf(i));
    peaks[x] = Math.max(peaks[x], Math.abs(audio[i]));
  }
  const scale = (0.28 * height) / (Math.max(...peaks) || 1);
  context.fillStyle = "#555";
  peaks.forEach((peak, x) => context.fillRect(x, 0.3 * height - peak * scale, 1, 2 * peak * scale + 1));

  context.strokeStyle = "#0b57d0";
  context.lineWidth = 2;
  context.beginPath();
  probabilities.forEach((p, index) => context.lineTo(xOf((index + 0.5) * FRAME), (0.98 - 0.35 * p) * height));
  context.stroke();
}

function list(table, segments) {
  table.replaceChildren();
  for (const { start, end } of segments) {
    const row = table.insertRow();
    row.insertCell().textContent = start.toFixed(2);
    row.insertCell().textContent = end.toFixed(2);
  }
}

const element = (id) => document.getElementById(id);

function report(message, isError = false) {
  element("status").textContent = message; // never innerHTML, since a file may have any name
  element("status").classList.toggle("error", isError);
}

async function show(model, file) {
  element("file").disabled = true; // the model has one state, so it takes one file at a time
  element("result").hidden = true;
  report(`Working on ${file.name}…`);
  try {
    const audio = await decode(file), duration = audio.length / RATE;
    const { probabilities, milliseconds } = await speechProbabilities(model, audio);
    const segments = segmentsOf(probabilities, duration);
    draw(element("plot"), audio, probabilities, segments);
    list(element("segments"), segments);
    element("result").hidden = false;
    const count = `${segments.length} ${segments.length === 1 ? "segment" : "segments"}`;
    const microseconds = (1000 * milliseconds) / probabilities.length;
    report(
      `${file.name} has ${count} of speech in ${duration.toFixed(2)} s. ` +
        `The model took ${milliseconds.toFixed(0)} ms, or ${microseconds.toFixed(0)} µs for each frame of 32 ms.`,
    );
  } catch (error) {
    report(`Cannot read ${file.name}: ${error.message}`, true);
  }
  element("file").disabled = false;
}

try {
  const model = await loadModel();
  element("file").addEventListener("change", ({ target }) => target.files.length && show(model, target.files[0]));
  element("file").disabled = false;
  report("Choose an audio file.");
} catch (error) {
  report(`Cannot load the model: ${error.message}`, true);
}
