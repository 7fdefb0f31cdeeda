// The page's state, kept in the URL's fragment so that a reload or a link brings it back.

const current = () => new URLSearchParams(location.hash.slice(1));

/** One part of the state, or "" if it is not set. Anyone may have written it. */
export const address = (key) => current().get(key) ?? "";

/** The fragment with these parts changed, for a link. An empty or null value removes its part. */
export function link(changes) {
  const parts = current();
  for (const [key, value] of Object.entries(changes)) {
    if (value) parts.set(key, value);
    else parts.delete(key);
  }
  return `#${parts}`;
}

/** With `replace`, the Back button skips this step, which suits typing. */
export function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", link(changes));
  dispatchEvent(new Event("hashchange"));
}

export const onAddressChange = (listener) => addEventListener("hashchange", () => listener());
