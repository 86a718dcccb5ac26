// The bearer token, which lasts as long as the tab, and the dialog that asks for it.
import { byId } from "./dom.js";

const KEY = "lodserve-token";
const dialog = /** @type {HTMLDialogElement} */ (byId("token-dialog"));
const field = /** @type {HTMLInputElement} */ (byId("token"));
const forget = byId("forget-token");

/** @type {Promise<boolean> | undefined} */
let asking;

export const token = () => sessionStorage.getItem(KEY);

/** Resolves to whether a token was given. Requests that are refused together share one dialog. */
export function askForToken() {
  asking ??= new Promise((resolve) => {
    byId("token-error").hidden = token() === null;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const isGiven = dialog.returnValue === "connect";
      if (isGiven) sessionStorage.setItem(KEY, field.value.trim());
      field.value = "";
      forget.hidden = token() === null;
      asking = undefined;
      resolve(isGiven);
    };
    dialog.showModal();
  });
  return asking;
}

forget.hidden = token() === null;
forget.onclick = () => {
  sessionStorage.removeItem(KEY);
  location.reload();
};
