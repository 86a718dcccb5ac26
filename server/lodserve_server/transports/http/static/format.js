// Figures as short text.

/** @param {number} value */
const rounded = (value) => `${Number(value.toPrecision(3))}`;

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1e-3) return `${Math.round(seconds * 1e6)} µs`;
  if (seconds < 1) return `${rounded(seconds * 1e3)} ms`;
  if (seconds < 120) return `${rounded(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

/** @param {number} bytes */
export function byteSize(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number | null} share */
export const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);

/** @param {number} perSecond */
export const rate = (perSecond) => perSecond.toFixed(perSecond < 100 ? 1 : 0);

/** @param {unknown} value An element of a tensor. */
export function item(value) {
  const isFraction = typeof value === "number" && !Number.isInteger(value);
  return isFraction ? `${Number(value.toPrecision(5))}` : `${value}`;
}

/** @param {unknown} error */
export const reason = (error) => (error instanceof Error ? error.message : `${error}`);
