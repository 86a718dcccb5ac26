// Shows the view that the address names: #status, #run or #run/TARGET.
import { fetchTargets } from "./api.js";
import { byId } from "./dom.js";
import { reason } from "./format.js";
import { linkTo, showTargets } from "./picker.js";
import { stopWatching, watchStatus } from "./status.js";
import { openTarget, stopCamera } from "./workbench.js";

async function route() {
  const isStatus = location.hash === "#status";
  for (const [view, isShown] of Object.entries({ run: !isStatus, status: isStatus })) {
    byId(`${view}-view`).hidden = !isShown;
    byId(`${view}-link`).setAttribute("aria-current", isShown ? "page" : "false");
  }
  byId("trouble").hidden = true;
  stopWatching();
  stopCamera();
  try {
    await (isStatus ? showStatus() : showRun());
  } catch (error) {
    byId("trouble-text").textContent = reason(error);
    byId("trouble").hidden = false;
  }
}

function showStatus() {
  document.title = "Status · lodserve";
  return watchStatus();
}

async function showRun() {
  const { hash } = location;
  // Pipelines come and go while the server runs, so the list is read each time.
  const targets = await fetchTargets();
  if (hash !== location.hash) return;
  const name = decodeURIComponent(hash.replace(/^#run\/?|^#.*/, ""));
  const named = (/** @type {string} */ wanted) => targets.find((each) => each.name === wanted);
  const target = name
    ? named(name)
    : (named("detect") ??
      targets.find(({ kind }) => kind === "pipeline") ??
      named("sequence_softmax"));
  showTargets(targets, target?.name ?? "");
  if (!target) {
    byId("workbench").hidden = true;
    throw new Error(
      `No target is named ${name}. If it is a pipeline, Status says why it did not load.`,
    );
  }
  document.title = `${target.name} · lodserve`;
  byId("run-link").setAttribute("href", linkTo(target.name));
  await openTarget(target);
  byId("workbench").hidden = false;
}

byId("retry").onclick = route;
addEventListener("hashchange", route);
route();
