// The viewer's token. It lasts as long as the tab, and travels only in a header.

import { find, write } from "./dom.js";

const KEY = "ndwire-token";
// Any other character would make `fetch` throw, which looks like a server that is down.
const WELL_FORMED = /^[!-~]+$/;

/** A browser may be set to deny storage. Then the token lasts until a reload. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let token = withStorage((storage) => storage.getItem(KEY));

const listeners = [];

export const onTokenChange = (listener) => listeners.push(listener);

export const currentToken = () => token;

function setToken(value, problem = "") {
  token = value;
  withStorage((storage) => (value ? storage.setItem(KEY, value) : storage.removeItem(KEY)));
  write(find("#token-error"), problem);
  for (const listener of listeners) listener();
}

export const rejectToken = () => setToken(null, "The server does not know this token.");

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const value = find("#token").value.trim();
  find("#token").value = "";
  if (WELL_FORMED.test(value)) setToken(value);
  else setToken(null, "A token is printable ASCII, with no spaces.");
});

find("#sign-out").addEventListener("click", () => {
  setToken(null);
  find("#token").focus();
});

export function showToken({ caller, takes_tokens: takesTokens }) {
  if (token && !takesTokens) setToken(null);
  find("#sign-in").hidden = !takesTokens || Boolean(caller);
  find("#signed-in").hidden = !takesTokens || !caller;
  find("#token-warning").hidden = window.isSecureContext || find("#sign-in").hidden;
  write(find("#caller"), caller ? `${caller.name}${caller.is_admin ? " (admin)" : ""}` : "");
}
