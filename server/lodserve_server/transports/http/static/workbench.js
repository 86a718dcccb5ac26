// Calls the chosen target whenever an input or an attribute changes, and shows the reply.
import { fetchExample, run, ServerError } from "./api.js";
import { showAttributes } from "./attributes.js";
import { openCamera } from "./camera.js";
import { showCode } from "./code.js";
import { byId, el, prose, say } from "./dom.js";
import { rate, reason } from "./format.js";
import { showInputs, takesPhoto } from "./inputs.js";
import { decodePhoto } from "./photo.js";
import { showResult } from "./results.js";
import { onPhoto, showDetections, showPhoto } from "./stage.js";

const INVITATION = "Drop or paste a photo here";
const UNREADABLE = "This browser cannot show that file";
// These describe raw frames, and the console sends only encoded files.
const FRAME_ATTRS = ["pixel_format", "color_space"];
const BUSY_STATUSES = [429, 503];
const BUSY_PAUSE_MS = 500;

/** @type {Target | undefined} */
let target;
/** @type {Target | undefined} The last one picked, whose example may still be on its way. */
let wanted;
/** @type {import("./inputs.js").Editor[]} */
let editors = [];
/** @type {() => Call["attrs"]} */
let readAttrs = () => [];
/** @type {File | undefined} The photo on the stage, which the next target gets too. */
let photo;
/** @type {Awaited<ReturnType<typeof openCamera>> | undefined} */
let camera;
// A new target or photo aborts this, so that no reply is drawn on a photo that it is not about.
let work = new AbortController();
let isRunning = false;
let isFilming = false;
let isOutdated = false;

const photoEditor = () => editors.find(({ slot }) => takesPhoto(slot));

/** @param {Target} chosen */
export async function openTarget(chosen) {
  wanted = chosen;
  if (JSON.stringify(chosen) === JSON.stringify(target)) return;
  const example = await fetchExample(chosen.name);
  if (wanted !== chosen) return;
  restart();
  target = chosen;
  showAbout(chosen);
  editors = showInputs(chosen, example.inputs, (slot) =>
    slot === photoEditor()?.slot ? changePhoto() : update(),
  );
  const attrs = chosen.attrs.filter(({ name }) => !(photoEditor() && FRAME_ATTRS.includes(name)));
  const resetAttrs = () => (readAttrs = showAttributes(attrs, example.attrs, update));
  resetAttrs();
  byId("reset").onclick = () => {
    resetAttrs();
    update();
  };
  byId("stage").hidden = byId("camera").hidden = !photoEditor();
  byId("workbench").hidden = false;
  showPhoto(undefined, INVITATION);
  if (photo && photoEditor()) photoEditor()?.take?.(photo);
  else update();
}

export function stopCamera() {
  if (isFilming) restart(true);
}

/** @param {Target} chosen */
function showAbout({ name, kind, doc }) {
  const [summary, ...details] = doc.split("\n\n").map((text) => el("p", {}, ...prose(text)));
  byId("name").textContent = name;
  byId("kind").textContent = kind;
  byId("doc").replaceChildren(
    summary,
    details.length ? el("details", {}, el("summary", {}, "More"), ...details) : "",
  );
}

/** Ends the calls in flight and the camera, and returns the signal for the work that follows. */
function restart(keepsResult = false) {
  work.abort();
  work = new AbortController();
  isRunning = isFilming = false;
  camera?.close();
  camera = undefined;
  byId("camera").textContent = "Use the camera";
  byId("progress").textContent = "";
  byId("progress").removeAttribute("aria-live");
  if (!keepsResult) show(undefined);
  return work.signal;
}

async function changePhoto() {
  const signal = restart();
  photo = /** @type {File} */ (photoEditor()?.read());
  const decoded = await decodePhoto(photo);
  if (signal.aborted) return;
  showPhoto(decoded, UNREADABLE);
  update();
}

/** @returns {Call & {missing: string[]}} */
function readCall() {
  /** @type {Call["inputs"]} */
  const inputs = [];
  const missing = [];
  for (const { slot, read, take } of editors) {
    const value = slot === photoEditor()?.slot ? photo : read();
    if (value === undefined && slot.optional) continue;
    if (value === undefined) missing.push(slot.name);
    // Until a file is chosen, the code names one that the reader can replace.
    const shown = value ?? (take && new File([], takesPhoto(slot) ? "photo.jpg" : "file"));
    if (shown) inputs.push([slot.name, shown]);
  }
  return {
    target: target?.name ?? "",
    inputs,
    attrs: readAttrs(),
    session: camera?.session,
    missing,
  };
}

/**
 * @param {Reply | undefined} reply
 * @param {number} [seconds]
 * @param {unknown} [error]
 */
function show(reply, seconds, error) {
  showResult(reply, seconds);
  showDetections(reply);
  say(byId("error"), error ? reason(error) : "");
}

/**
 * Makes one call, and returns what `show` takes.
 * @param {AbortSignal} signal
 * @param {boolean} isAsked Whether a missing input is an error, rather than a reason to wait.
 * @returns {Promise<Parameters<typeof show>>}
 */
async function call(signal, isAsked) {
  try {
    const request = readCall();
    showCode(request);
    if (request.missing.length) {
      return [undefined, 0, isAsked && `Give ${request.missing.join(" and ")} first.`];
    }
    const start = performance.now();
    return [await run(request, signal), (performance.now() - start) / 1000];
  } catch (error) {
    return [undefined, 0, error];
  }
}

/** One call is in flight at a time. Changes made meanwhile lead to one more, with the last values. */
async function refresh(isAsked = false) {
  isOutdated = true;
  if (isRunning || !target) return;
  const { signal } = work;
  isRunning = true;
  byId("progress").textContent = "Running…";
  while (isOutdated) {
    isOutdated = false;
    const outcome = await call(signal, isAsked);
    if (signal.aborted) return;
    show(...outcome);
  }
  isRunning = false;
  byId("progress").textContent = "";
}

const update = () => void refresh();

/** Sends frames one after another. Each is shown with its own reply, so boxes never trail. */
async function film() {
  const signal = restart(true);
  isRunning = isFilming = true;
  byId("camera").textContent = "Stop the camera";
  try {
    const opened = await openCamera();
    if (signal.aborted) return opened.close();
    camera = opened;
    photoEditor()?.element.querySelector(".note")?.replaceChildren();
    byId("progress").setAttribute("aria-live", "off");
    const times = [performance.now()];
    for (;;) {
      const frame = await opened.frame();
      if (signal.aborted) return;
      photo = frame;
      const [outcome, decoded] = await Promise.all([call(signal, true), decodePhoto(frame)]);
      if (signal.aborted) return;
      showPhoto(decoded, UNREADABLE);
      show(...outcome);
      times.push(performance.now());
      if (times.length > 20) times.shift();
      byId("progress").textContent =
        `${rate((1000 * (times.length - 1)) / (performance.now() - times[0]))} frames/s`;
      const [, , error] = outcome;
      if (error instanceof ServerError && BUSY_STATUSES.includes(error.status)) {
        await new Promise((resolve) => setTimeout(resolve, BUSY_PAUSE_MS));
      } else if (error) throw error;
    }
  } catch (error) {
    if (signal.aborted) return;
    restart(true);
    say(byId("error"), reason(error));
  }
}

byId("camera").onclick = () => (isFilming ? stopCamera() : film());
byId("inputs-form").onsubmit = (event) => {
  event.preventDefault();
  refresh(true);
};
byId("invitation").onclick = () => photoEditor()?.element.querySelector("button")?.click();
onPhoto((file) => (photoEditor() ?? editors.find(({ take }) => take))?.take?.(file));
