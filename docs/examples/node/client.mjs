// Usage: node client.mjs PROTO_ROOT [ADDRESS]
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const [protoRoot, address = "localhost:8001"] = process.argv.slice(2);
const definition = loader.loadSync("lodserve_proto/v1/inference.proto", {
  includeDirs: [protoRoot],
  longs: Number,
});
/** @type {any} The services are known only once the files are loaded. */
const packages = grpc.loadPackageDefinition(definition);
const { InferenceService } = packages.lodserve.v1;
const client = new InferenceService(address, grpc.credentials.createInsecure(), {
  "grpc.max_receive_message_length": -1,
});

/**
 * @param {string} name
 * @param {number[]} values
 * @param {number[][]} lod
 */
function tensor(name, values, lod = []) {
  return {
    name,
    dtype: "DATA_TYPE_FLOAT32",
    shape: [values.length],
    lod: lod.map((offsets) => ({ offsets })),
    rawData: Buffer.from(Float32Array.from(values).buffer),
  };
}

// The copy aligns the bytes, as a Float32Array requires.
/** @param {{rawData: Buffer}} output */
const floats = ({ rawData }) => Array.from(new Float32Array(Uint8Array.from(rawData).buffer));

// One call, on two sequences.
const run = promisify(client.run.bind(client));
const { outputs } = await run({
  target: "sequence_softmax",
  inputs: [tensor("X", [1, 2, 3, 1, 1], [[0, 3, 5]])],
});
console.log(JSON.stringify({ data: floats(outputs[0]), lod: outputs[0].lod[0].offsets }));

// A stream. Its second frame fails, and its third is answered all the same.
const stream = client.runStream();
for (const axis of [0, 7, -1]) {
  stream.write({
    target: "softmax",
    inputs: [tensor("X", [1, 1])],
    attrs: { axis: { intValue: axis } },
  });
}
stream.end();
for await (const { outputs, error } of stream) {
  console.log(JSON.stringify(error ?? { data: floats(outputs[0]) }));
}
client.close();
