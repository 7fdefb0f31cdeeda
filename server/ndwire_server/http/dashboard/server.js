// Asking the server, with the viewer's token.

import { currentToken, onTokenChange, rejectToken } from "./token.js";

const TIMEOUT_MS = 5000;

async function refusal(response) {
  // A proxy's own error page is HTML, and of no use here.
  const isOurs = response.headers.get("Content-Type")?.startsWith("text/plain");
  const text = isOurs ? (await response.text()).trim() : "";
  return { status: response.status, why: `The answer was HTTP ${response.status}${text && `: ${text}`}.` };
}

/** Gives `{ found }`, or `{ why }` and any `status`. It never throws, and a wrong token signs out. */
export async function ask(route, query = {}, method = "GET") {
  const token = currentToken();
  try {
    const response = await fetch(`_dashboard/${route}?${new URLSearchParams(query)}`, {
      method,
      headers: { "Ndwire-Page": "1", ...(token && { Authorization: `Bearer ${token}` }) },
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (response.ok) return { found: await response.json() };
    if (response.status === 401 && token && token === currentToken()) rejectToken();
    return await refusal(response);
  } catch (error) {
    if (error.name === "SyntaxError") return { why: "Something else answers at its address." };
    return { why: error.name === "TypeError" ? "The connection failed." : "It did not answer in time." };
  }
}

/** Asks one route again and again, and hands `receive` each answer that is not outdated. */
export class Feed {
  #query = null;
  #turn = 0;
  #timer;

  constructor(route, receive, seconds = 1) {
    Object.assign(this, { route, receive, seconds });
    // Cards hear of it first, so that one which needs a viewer can stop its feed.
    onTokenChange(() => queueMicrotask(() => this.refresh()));
    // A hidden tab's timers may run only once a minute.
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
  }

  /**
   * Sets the query, or a function that makes it each time. null stops the feed.
   * The same query again changes nothing, so a card may call this whenever it is drawn.
   */
  follow(query) {
    if (JSON.stringify(query) === JSON.stringify(this.#query)) return;
    this.#query = query;
    this.refresh();
  }

  async refresh() {
    clearTimeout(this.#timer);
    const [turn, query] = [++this.#turn, this.#query];
    if (!query) return;
    const answer = await ask(this.route, typeof query === "function" ? query() : query);
    // A late answer must not bring back what the last viewer or the last query saw.
    if (turn !== this.#turn) return;
    this.#timer = setTimeout(() => this.refresh(), 1000 * this.seconds);
    this.receive(answer);
  }
}
