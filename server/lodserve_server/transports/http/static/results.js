// A reply as tables: detections, a classifier's labels, other outputs, and the time of each step.
import { bar, byId, el, note, table } from "./dom.js";
import { duration, item, percent } from "./format.js";
import { colourOf, hasTextLines, titleOf } from "./overlay.js";

const MOST_ROWS = 100;
const MOST_COLUMNS = 12;
const MOST_CHARACTERS = 300;
const IN_DETECTIONS = ["Out", "Labels", "Keypoints", "Corners", "TrackIds", "Masks", "SourceSize"];

/**
 * @param {Reply | undefined} reply
 * @param {number} seconds The round trip.
 */
export function showResult(reply, seconds = 0) {
  byId("result-card").hidden = byId("timings-card").hidden = !reply;
  if (!reply) return;
  const { outputs, detections } = reply;
  const ranked = detections ? undefined : ranking(outputs);
  const covered = ranked ? ["Labels", "Scores", "Classes"] : detections ? [...IN_DETECTIONS] : [];
  const isText = hasTextLines(reply);
  if (isText) covered.push("Text", "Confidence");
  byId("result-card").classList.toggle("drawn", Boolean(detections));
  byId("result").replaceChildren(
    ...(detections ?? []).map((found) =>
      detectionTable(isText ? asServed(found, outputs.Out) : found),
    ),
    ...(ranked ? [ranked] : []),
    ...Object.entries(outputs)
      .filter(([name]) => !covered.includes(name))
      .map(([name, tensor]) => tensorTable(name, tensor)),
  );
  byId("version").textContent = `version ${reply.version}`;
  byId("round-trip").textContent = `${duration(seconds)} round trip`;
  byId("timings").replaceChildren(
    ...timeBars("Steps", reply.step_timings ?? {}),
    ...timeBars("Stages", reply.timings),
  );
}

/**
 * @param {HTMLTableElement} content
 * @param {string} className
 * @param {number} count How many rows there were before the cut.
 */
function scrolling(content, className, count) {
  const rest = count > MOST_ROWS ? [note(`The first ${MOST_ROWS} of ${count} rows.`)] : [];
  return el("div", { className: `scroll ${className}`, tabIndex: 0 }, content, ...rest);
}

/** @param {number | null} score */
const scoreCell = (score) => el("span", { className: "share" }, bar(score ?? 0), percent(score));

/**
 * Detections come best first, but Out has lines of text in reading order.
 * @param {Detection[]} detections
 * @param {Tensor} out
 */
function asServed(detections, out) {
  const key = (/** @type {(number | null)[]} */ box) =>
    `${box.map((value) => Math.round(Number(value)))}`;
  const rows = new Map(
    /** @type {number[][]} */ (out.data).map((row, index) => [key(row.slice(2)), index]),
  );
  const rowOf = (/** @type {Detection} */ found) => rows.get(key(found.box)) ?? rows.size;
  return [...detections].sort((a, b) => rowOf(a) - rowOf(b));
}

/** @param {Detection[]} detections */
function detectionTable(detections) {
  if (!detections.length) return note("Nothing was found. A lower threshold may find more.");
  const rows = detections.slice(0, MOST_ROWS).map((found) => {
    const swatch = el("span", { className: "swatch" });
    swatch.style.background = colourOf(found);
    const box = found.box.map((value) =>
      value === null ? "–" : Math.abs(value) < 2 ? Number(value.toFixed(2)) : Math.round(value),
    );
    return [
      el("span", { className: "label" }, swatch, titleOf(found)),
      scoreCell(found.score),
      box.join(", "),
    ];
  });
  return scrolling(
    table([`${detections.length} found`, "Score", "Box"], rows),
    "detections",
    detections.length,
  );
}

/** @param {Tensor} tensor */
const flat = ({ data }) => [data].flat(Infinity);

/** @param {Reply["outputs"]} outputs */
function ranking({ Labels, Scores }) {
  const isOneItem =
    Labels &&
    Scores &&
    `${Labels.shape}` === `${Scores.shape}` &&
    Labels.shape.length === 2 &&
    Labels.shape[0] === 1;
  if (!isOneItem) return undefined;
  const scores = flat(Scores).map(Number);
  const areShares = scores.every((score) => score >= 0 && score <= 1);
  const rows = flat(Labels)
    .slice(0, MOST_ROWS)
    .map((label, row) => [
      el("span", { className: "label" }, `${label}`),
      areShares ? scoreCell(scores[row]) : item(scores[row]),
    ]);
  return scrolling(table(["Label", "Score"], rows), "ranking", scores.length);
}

/**
 * Shows a row for each index but the last. With a LoD, a column names each row's sequence.
 * @param {string} name
 * @param {Tensor} tensor
 */
function tensorTable(name, tensor) {
  const { dtype, shape, lod } = tensor;
  const items = flat(tensor);
  const [outer, width] =
    shape.length > 1 ? [shape.slice(0, -1), shape[shape.length - 1]] : [shape, 1];
  const count = items.length && items.length / width;
  const offsets = lod.at(-1);
  const columns = Math.min(width, MOST_COLUMNS);
  const more = width > columns ? ["…"] : [];
  const cell = (/** @type {unknown} */ value) => {
    const text = item(value);
    return text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}…` : text;
  };
  const rows = Array.from({ length: Math.min(count, MOST_ROWS) }, (_, row) => {
    let stride = count;
    const index = outer.map((size) => Math.floor(row / (stride /= size)) % size);
    const sequence = offsets ? [`${offsets.findIndex((end) => end > index[0]) - 1}`] : [];
    return [
      index.join(", "),
      ...sequence,
      ...items.slice(row * width, row * width + columns).map(cell),
      ...more,
    ];
  });
  const numbers =
    shape.length > 1 ? Array.from({ length: columns }, (_, column) => `${column}`) : ["Value"];
  const facts = `${dtype} [${shape.join(", ")}]${lod.length ? `, LoD ${cell(JSON.stringify(lod))}` : ""}`;
  return el(
    "div",
    { className: "output" },
    el("h3", {}, name, " ", el("span", { className: "note" }, facts)),
    count
      ? scrolling(
          table(["Row", ...(offsets ? ["Sequence"] : []), ...numbers, ...more], rows),
          "tensor",
          count,
        )
      : note("Empty."),
  );
}

/**
 * @param {string} title
 * @param {Record<string, number>} times
 */
function timeBars(title, times) {
  const total = Object.values(times).reduce((sum, seconds) => sum + seconds, 0);
  const rows = Object.entries(times).map(([name, seconds]) => [
    name,
    bar(seconds / total),
    duration(seconds),
  ]);
  return rows.length ? [table([title, "Share", "Time"], rows)] : [];
}
