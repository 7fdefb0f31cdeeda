// Names and messages are users' text, so nothing on this page is ever parsed as HTML.

export const find = (selector, root = document) => root.querySelector(selector);

export const clone = (template) => find(`template#${template}`).content.firstElementChild.cloneNode(true);

/** Unchanged text is left alone, so that a selection survives and screen readers stay quiet. */
export function write(element, text, tone) {
  if (element.textContent !== text) element.textContent = text;
  if (tone !== undefined) element.dataset.tone = tone;
}

/** Gives `parent` a row for each item, and reuses the row that had the same key. */
export function list(parent, template, items, keyOf, fill) {
  const old = new Map([...parent.children].map((row) => [row.dataset.key, row]));
  items.forEach((item, index) => {
    const key = keyOf(item);
    const row = old.get(key) ?? clone(template);
    old.delete(key);
    row.dataset.key = key;
    fill(row, item);
    if (parent.children[index] !== row) parent.insertBefore(row, parent.children[index] ?? null);
  });
  while (parent.children.length > items.length) parent.lastElementChild.remove();
}

/** Each share is from 0 to 1, and they lie end to end. */
export function fillBar(bar, ...shares) {
  shares.forEach((share, index) => {
    bar.children[index].style.width = `${100 * Math.min(share, 1)}%`;
  });
  const total = shares.reduce((sum, share) => sum + share);
  if (bar.hasAttribute("role")) bar.setAttribute("aria-valuenow", Math.floor(100 * Math.min(total, 1)));
}

export function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}
