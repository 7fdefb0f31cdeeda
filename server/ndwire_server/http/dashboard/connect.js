// The line that connects to this server, and its Copy button.

import { find, write } from "./dom.js";

const SAID_MS = 2000;

const [line, button] = [find("#connect code"), find("#connect button")];

button.addEventListener("click", () => {
  // `navigator.clipboard` is missing on plain HTTP. If this fails too, the line stays selected.
  getSelection().selectAllChildren(line);
  write(button, document.execCommand("copy") ? "Copied" : "Selected");
  setTimeout(() => write(button, "Copy"), SAID_MS);
});

export function showConnection({ connection }) {
  write(line, connection.line);
  write(find("#connect p"), connection.notes.join(" "));
}
