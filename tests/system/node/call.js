// Usage: node call.js ADDRESS [TOKEN]. It knows ndwire only by the .proto files.
const path = require("node:path");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const protoLoader = require("@grpc/proto-loader");

const definition = protoLoader.loadSync("ndwire/v1/service.proto", {
  includeDirs: [path.join(__dirname, "../../../protos")],
  enums: String,
  longs: Number,
});
const { TensorService } = grpc.loadPackageDefinition(definition).ndwire.v1;

const [address, token] = process.argv.slice(2);
const client = new TensorService(address, grpc.credentials.createInsecure(), {
  "grpc.enable_http_proxy": 0,
});
const metadata = new grpc.Metadata();
if (token) metadata.set("authorization", `Bearer ${token}`);
const call = (request) => promisify(client.Call).call(client, request, metadata);

function float32(shape, values) {
  const data = Buffer.from(Float32Array.from(values).buffer);
  return { tensor: { dtype: "DTYPE_FLOAT32", shape, data } };
}

async function main() {
  const x = float32([2, 3], [1, 2, 3, 4, 5, 6]);
  const y = float32([3, 1], [1, 10, 100]);
  const reply = await call({ op: "matmul", inputs: { x, y } });
  const { dtype, shape, data } = Object.values(reply.outputs)[0].tensor;
  // A copy, since a view of the reply's buffer may not be aligned.
  const values = [...new Float32Array(Uint8Array.from(data).buffer)];
  const mismatch = await call({ op: "matmul", inputs: { x, y: x } }).catch((error) => error);
  console.log(JSON.stringify({ dtype, shape, values, mismatch: grpc.status[mismatch.code] }));
}

main()
  .catch((error) => {
    console.error(error.message);
    process.exitCode = 1;
  })
  .finally(() => client.close());
