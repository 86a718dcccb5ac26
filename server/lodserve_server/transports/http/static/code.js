// The card that shows the call as code.
import { byId } from "./dom.js";
import { asCurl, asPython } from "./snippets.js";

const code = byId("code");
const copy = byId("copy");
const languages = new Map([
  [byId("as-curl"), asCurl],
  [byId("as-python"), asPython],
]);

let write = asCurl;
/** @type {Call | undefined} */
let shown;

/** @param {Call | undefined} call */
export function showCode(call) {
  shown = call;
  byId("code-card").hidden = !call;
  const text = call ? write(call) : "";
  // Setting the same text again would clear a selection at each of the camera's frames.
  if (text === code.textContent) return;
  code.textContent = text;
  copy.textContent = "Copy";
}

for (const [button, writer] of languages) {
  button.onclick = () => {
    for (const each of languages.keys()) each.setAttribute("aria-pressed", `${each === button}`);
    write = writer;
    showCode(shown);
  };
}

copy.onclick = () => {
  // Browsers withhold navigator.clipboard from a page on plain HTTP, which a board often serves.
  getSelection()?.selectAllChildren(code);
  copy.textContent = document.execCommand("copy") ? "Copied" : "Selected";
};
