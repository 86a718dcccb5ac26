// The searchable list of targets. On a narrow screen it is folded away until it is wanted.
import { byId, el, note } from "./dom.js";

const search = /** @type {HTMLInputElement} */ (byId("search"));
const browse = byId("browse");
const list = byId("targets");

/** @type {Target[]} */
let targets = [];
let current = "";

/** @param {string} name */
export const linkTo = (name) => `#run/${encodeURIComponent(name)}`;

/**
 * @param {Target[]} all
 * @param {string} chosen
 */
export function showTargets(all, chosen) {
  targets = all;
  current = chosen;
  render();
}

function render() {
  const query = search.value.trim().toLowerCase();
  const summary = (/** @type {Target} */ target) => target.doc.split("\n")[0].replaceAll("`", "");
  const rank = (/** @type {Target} */ { name }) =>
    Number(name.toLowerCase() === query) + Number(name.toLowerCase().includes(query));
  const found = targets
    .filter((target) => `${target.name} ${summary(target)}`.toLowerCase().includes(query))
    .sort((a, b) => rank(b) - rank(a));
  const groups = Object.entries({ pipeline: "Pipelines", operator: "Operators" }).flatMap(
    ([kind, title]) => {
      const items = found
        .filter((target) => target.kind === kind)
        .map((target) => {
          const link = el("a", { href: linkTo(target.name), title: summary(target) }, target.name);
          if (target.name === current) link.setAttribute("aria-current", "true");
          // The list is one tab stop, and the arrow keys move within it.
          link.tabIndex = -1;
          return el("li", {}, link);
        });
      return items.length
        ? [el("h2", {}, title, el("span", {}, `${items.length}`)), el("ul", {}, ...items)]
        : [];
    },
  );
  list.replaceChildren(...(groups.length ? groups : [note("No target matches.")]));
  const stop = links().find((link) => link.hasAttribute("aria-current")) ?? links()[0];
  if (stop) stop.tabIndex = 0;
}

const links = () => [...list.querySelectorAll("a")];

/** @param {boolean} isOpen */
const unfold = (isOpen) => browse.setAttribute("aria-expanded", `${isOpen}`);

browse.onclick = () => unfold(browse.getAttribute("aria-expanded") === "false");
search.oninput = () => {
  unfold(true);
  render();
};
search.addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  (links().find((link) => link.textContent === search.value.trim()) ?? links()[0])?.click();
});
list.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLAnchorElement)) return;
  unfold(false);
  byId("name").focus({ preventScroll: true });
});
byId("picker").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  unfold(true);
  const stops = [search, ...links()];
  stops[stops.findIndex((stop) => stop === document.activeElement) + step]?.focus();
};
