// Draws detections: shapes in the photo's own pixels, and tags at a size that stays legible.
import { el, svg } from "./dom.js";
import { percent } from "./format.js";

// Dark text is legible on each of these.
const COLOURS = [
  "#3ee0bf",
  "#ffc93c",
  "#7cb8ff",
  "#ff8fb1",
  "#b6e85c",
  "#c9a6ff",
  "#ff9f5a",
  "#6fe3ff",
  "#f5f08a",
  "#ff8a80",
  "#a5b4fc",
];
// These chains join COCO's 17 points: the head, the trunk and the four limbs.
const LIMBS = [
  [3, 1, 0, 2, 4],
  [5, 6, 12, 11, 5],
  [5, 7, 9],
  [6, 8, 10],
  [11, 13, 15],
  [12, 14, 16],
];
const LEAST_KEYPOINT_SCORE = 0.5;
const MOST_DRAWN = 500;

/** @param {Reply} reply */
export const hasTextLines = ({ detections, outputs }) =>
  Boolean(detections && outputs.Text && !outputs.Labels);

/** @param {Detection} found */
const isTracked = (found) => (found.track_id ?? -1) >= 0;

/** @param {Detection} found */
export const colourOf = (found) =>
  COLOURS[Math.abs(isTracked(found) ? Number(found.track_id) : found.class) % COLOURS.length];

/** @param {Detection} found */
export const titleOf = (found) =>
  isTracked(found) ? `#${found.track_id} ${found.label}` : found.label;

/**
 * @param {Detection[]} detections Best first.
 * @param {number} width
 * @param {number} height
 * @param {boolean} isText Whether the labels are text that was read, which is set in its boxes.
 */
export function overlay(detections, width, height, isText) {
  const drawn = detections
    .filter(({ box, corners = [] }) => ![...box, ...corners.flat()].includes(null))
    .slice(0, MOST_DRAWN)
    .reverse();
  const groups = drawn.map((found) =>
    svg("g", { color: colourOf(found), class: isText ? "line" : "" }, ...shapes(found)),
  );
  // The texts come last, since neighbouring lines overlap.
  if (isText) groups.push(...drawn.map(textLine));
  const tags = isText ? [] : drawn.map((found) => tag(found, width, height));
  return [
    svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, ...groups),
    ...tags,
  ];
}

/** @param {Detection} found */
function outline({ box, corners }) {
  const [left, top, right, bottom] = box;
  return /** @type {number[][]} */ (
    corners ?? [
      [left, top],
      [right, top],
      [right, bottom],
      [left, bottom],
    ]
  );
}

/** @param {Detection} found */
function shapes(found) {
  const parts = [svg("polygon", { class: "box", points: outline(found).join(" ") })];
  if (found.mask) {
    const runs = found.mask.runs.map(([y, first, end]) => `M${first} ${y}H${end}v1H${first}z`);
    parts.unshift(svg("path", { class: "mask", d: runs.join("") }));
  }
  if (found.keypoints) {
    const points = found.keypoints.map(([x, y, score]) =>
      x !== null && y !== null && Number(score) >= LEAST_KEYPOINT_SCORE ? `${x} ${y}` : "",
    );
    const limbs = (points.length === 17 ? LIMBS : []).flatMap((chain) =>
      chain.slice(1).map((end, index) => [points[chain[index]], points[end]]),
    );
    const lines = limbs.filter(([from, to]) => from && to).map(([from, to]) => `M${from}L${to}`);
    const dots = points
      .filter(Boolean)
      .map((point) => `M${point}h0`)
      .join("");
    parts.push(
      svg("path", { class: "limbs", d: lines.join("") }),
      svg("path", { class: "rims", d: dots }),
      svg("path", { class: "points", d: dots }),
    );
  }
  return parts;
}

/** @param {Detection} found */
function textLine(found) {
  const [[x, y], [rightX, rightY], , [belowX, belowY]] = outline(found);
  const [length, height] = [Math.hypot(rightX - x, rightY - y), Math.hypot(belowX - x, belowY - y)];
  const degrees = (Math.atan2(rightY - y, rightX - x) * 180) / Math.PI;
  return svg(
    "text",
    {
      x: 0.02 * length,
      y: 0.72 * height,
      "font-size": 0.64 * height,
      textLength: 0.96 * length,
      lengthAdjust: "spacingAndGlyphs",
      transform: `translate(${x} ${y}) rotate(${degrees})`,
    },
    new Text(found.label),
  );
}

/**
 * @param {Detection} found
 * @param {number} width
 * @param {number} height
 */
function tag(found, width, height) {
  const [x, y] = outline(found).reduce((best, corner) => (corner[1] < best[1] ? corner : best));
  const element = el(
    "span",
    { className: "tag" },
    el("b", {}, titleOf(found)),
    ` ${percent(found.score)}`,
  );
  element.style.background = colourOf(found);
  element.style.setProperty("--x", `${Math.min(Math.max(x / width, 0), 1)}`);
  element.style.setProperty("--y", `${Math.min(Math.max(y / height, 0), 1)}`);
  return element;
}
