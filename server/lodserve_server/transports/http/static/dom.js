// Builds elements. Strings always become text nodes, so nothing from the server is read as markup.

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Partial<HTMLElementTagNameMap[K]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[K]}
 */
export function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Node[]} children
 */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  element.append(...children);
  return element;
}

/** @param {string} id */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no #${id}`);
  return element;
}

/**
 * Shows a message, or hides the element if there is none.
 * @param {HTMLElement} element
 * @param {string} message
 */
export function say(element, message) {
  // A screen reader repeats an alert whose text is set again.
  if (element.textContent !== message) element.textContent = message;
  element.hidden = !message;
}

/**
 * Renders a declaration's Markdown, of which only `code` is understood.
 * @param {string} text
 */
export function prose(text) {
  return text.split("`").map((part, index) => (index % 2 ? el("code", {}, part) : part));
}

/**
 * @param {string[]} headings
 * @param {(Node | string)[][]} rows
 */
export function table(headings, rows) {
  const head = el("tr", {}, ...headings.map((text) => el("th", { scope: "col" }, text)));
  const body = rows.map((row) => el("tr", {}, ...row.map((cell) => el("td", {}, cell))));
  return el("table", {}, el("thead", {}, head), el("tbody", {}, ...body));
}

/**
 * A bar that illustrates the figure beside it.
 * @param {number} share From 0 to 1.
 */
export function bar(share) {
  const filled = el("span");
  filled.style.width = `${100 * Math.min(Math.max(share || 0, 0), 1)}%`;
  return el("span", { className: "meter" }, filled);
}

/** @param {string} text */
export const note = (text) => el("p", { className: "note" }, text);
