// Calls a model in a loop for exported.py, which describes the protocol.
// Its arguments are the path of onnxruntime-web and an ONNX file to run on that. With none it runs model.wasm.
// Either way a step starts from inputs in JavaScript's memory, and ends with outputs there.

const fs = require("node:fs");
const readline = require("node:readline");

const call = JSON.parse(fs.readFileSync("call.json"));
const size = (shape) => shape.reduce((a, b) => a * b, 1);
const [inputSizes, outputSizes] = [call.inputs, call.outputs].map((shapes) => Object.values(shapes).map(size));

function readFeeds() {
  const values = new Float32Array(new Uint8Array(fs.readFileSync("inputs.bin")).buffer);
  const feeds = [];
  for (let at = 0; at < values.length; ) feeds.push(inputSizes.map((count) => values.slice(at, (at += count))));
  return feeds;
}

// A contender is a function that runs some steps, and returns the outputs of the last.

async function exported(nextFeed) {
  const { instance } = await WebAssembly.instantiate(fs.readFileSync("model.wasm"));
  const { memory, model_state_size, model_reset, model_step } = instance.exports;
  const allocate = (bytes) => memory.grow(Math.ceil(bytes / 65536)) * 65536;
  const state = allocate(model_state_size());
  const sizes = [...inputSizes, ...outputSizes];
  const addresses = sizes.map((count) => allocate(4 * count));
  const views = sizes.map((count, n) => new Float32Array(memory.buffer, addresses[n], count));
  const outputs = outputSizes.map((count) => new Float32Array(count));
  model_reset(state);
  return (steps) => {
    while (steps--) {
      nextFeed().forEach((input, n) => views[n].set(input));
      model_step(state, ...addresses);
      outputs.forEach((output, n) => output.set(views[inputSizes.length + n]));
    }
    return outputs;
  };
}

async function onnxruntimeWeb(nextFeed) {
  const ort = require("node:module").createRequire(`${process.argv[2]}/`)("onnxruntime-web");
  Object.assign(ort.env.wasm, { numThreads: 1, simd: true });
  const session = await ort.InferenceSession.create(fs.readFileSync(process.argv[3]), {
    executionProviders: ["wasm"],
    graphOptimizationLevel: "all",
    enableCpuMemArena: true,
    enableMemPattern: true,
    logSeverityLevel: 3,
  });
  const [inputs, states] = [Object.keys(call.inputs), Object.entries(call.state)];
  const feed = {};
  const set = (name, values) => (feed[name] = new ort.Tensor("float32", values, call.shapes[name]));
  for (const [name] of states) set(name, new Float32Array(size(call.shapes[name])));
  return async (steps) => {
    let results;
    while (steps--) {
      nextFeed().forEach((input, n) => set(inputs[n], input));
      results = await session.run(feed);
      for (const [name, source] of states) {
        if (results[source].dims.length === call.shapes[name].length) feed[name] = results[source];
        else set(name, results[source].data);
      }
    }
    return Object.keys(call.outputs).map((name) => results[name].data);
  };
}

async function main() {
  const feeds = readFeeds();
  let calls = 0;
  const run = await (process.argv[2] ? onnxruntimeWeb : exported)(() => feeds[calls++ % feeds.length]);
  const file = fs.openSync("outputs.bin", "w");
  while (calls < feeds.length) for (const output of await run(1)) fs.writeSync(file, output);
  fs.closeSync(file);

  console.log("ready");
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const start = performance.now();
    await run(Number(line));
    console.log(String((performance.now() - start) / 1000));
  }
}

main().catch((error) => {
  console.error(String(error));
  process.exit(1);
});
