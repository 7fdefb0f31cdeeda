// Usage: node search.js SENTENCE. It needs Node.js 18 and no packages.
// NDWIRE_URL is the server's HTTP port, and NDWIRE_TOKEN is a token if the server needs one.
const { embedRequest, readIndex } = require("./tokenize.js");

const { NDWIRE_URL = "http://127.0.0.1:9464", NDWIRE_TOKEN } = process.env;

async function infer(name, request) {
  const response = await fetch(`${NDWIRE_URL}/v2/models/${name}/infer`, {
    method: "POST",
    headers: NDWIRE_TOKEN ? { authorization: `Bearer ${NDWIRE_TOKEN}` } : {},
    body: JSON.stringify(request),
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error);
  return Object.fromEntries(reply.outputs.map((output) => [output.name, output]));
}

async function main() {
  const sentence = process.argv.slice(2).join(" ");
  if (!sentence) throw new Error("give a sentence to search for");
  const { vocabulary, documents } = readIndex();
  const { embedding } = await infer("embed", embedRequest(sentence, vocabulary));
  const { scores, indices } = await infer("nearest", { inputs: [embedding] });
  indices.data.forEach((row, rank) => console.log(scores.data[rank].toFixed(3), documents[row]));
}

main().catch((error) => {
  console.error(error.cause?.message ?? error.message);
  process.exitCode = 1;
});
