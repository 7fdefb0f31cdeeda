// Turns a sentence into a request for `embed`. Run alone, it prints that request.
const fs = require("node:fs");

const MAX_TOKENS = 256;
const MAX_WORD = 100;
// BERT makes a word of each punctuation mark and each Chinese character.
const ALONE = /[\p{P}!-\/:-@\[-`{-~\p{Unified_Ideograph}]/gu;

function readIndex() {
  if (!fs.existsSync("search-index.json")) throw new Error("run publish.py in this folder first");
  const { vocabulary, documents } = JSON.parse(fs.readFileSync("search-index.json", "utf8"));
  return { vocabulary: new Map(Object.entries(vocabulary)), documents };
}

// WordPiece: take the longest known start of the word, and go on with the rest.
function pieces(word, vocabulary) {
  const found = [];
  for (let start = 0, end; start < word.length; start = end) {
    const piece = () => (start ? "##" : "") + word.slice(start, end);
    for (end = word.length; end > start && !vocabulary.has(piece()); ) end--;
    if (end === start) return ["[UNK]"];
    found.push(piece());
  }
  return found;
}

function embedRequest(sentence, vocabulary) {
  const plain = sentence.normalize("NFD").replace(/\p{Mn}|(?![\t\n\r])\p{C}/gu, "").toLowerCase();
  const words = plain.replace(ALONE, " $& ").match(/\S+/g) ?? [];
  const tokens = words.flatMap((x) => (x.length > MAX_WORD ? ["[UNK]"] : pieces(x, vocabulary)));
  const ids = ["[CLS]", ...tokens.slice(0, MAX_TOKENS - 2), "[SEP]"].map((x) => vocabulary.get(x));
  const input = (name, data) => ({ name, datatype: "INT64", shape: [1, ids.length], data });
  return {
    inputs: [
      input("input_ids", ids),
      input("attention_mask", ids.map(() => 1)),
      input("token_type_ids", ids.map(() => 0)),
    ],
  };
}

module.exports = { embedRequest, readIndex };

if (require.main === module) {
  const sentence = process.argv.slice(2).join(" ");
  console.log(JSON.stringify(embedRequest(sentence, readIndex().vocabulary)));
}
