// The status view, which asks the server once a second while it is shown.
import { activity, percentile } from "./activity.js";
import { fetchStatus, ServerError } from "./api.js";
import { bar, byId, el, note, say, svg, table } from "./dom.js";
import { byteSize, duration, percent, rate, reason } from "./format.js";

const INTERVAL_MS = 1000;
const WINDOW_SAMPLES = 10;
const CHART_SAMPLES = 60;

/** @type {Status[]} */
let samples = [];
let watching = new AbortController();
let shownPipelines = "";

export const stopWatching = () => watching.abort();

export async function watchStatus() {
  stopWatching();
  const { signal } = (watching = new AbortController());
  samples = [];
  while (!signal.aborted) {
    try {
      const now = await fetchStatus();
      if (signal.aborted) return;
      const hasRestarted = now.uptime_seconds < (samples.at(-1)?.uptime_seconds ?? 0);
      samples = hasRestarted ? [now] : [...samples.slice(-CHART_SAMPLES), now];
      render(now);
      say(byId("status-error"), "");
    } catch (error) {
      if (error instanceof ServerError && error.status === 401) throw error;
      say(byId("status-error"), reason(error));
    }
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
    // A hidden tab gets no animation frame, and so asks nothing.
    await new Promise(requestAnimationFrame);
  }
}

/** @param {Status} now */
function render(now) {
  const before = samples.slice(-WINDOW_SAMPLES - 1, -1)[0];
  const recent = activity(before, now);
  const steps = samples.slice(1).map((sample, index) => activity(samples[index], sample));
  const bounds = now.duration_bounds_seconds;
  /** @type {(share: number, counts: number[]) => string} */
  const latency = (share, counts) => {
    const seconds = percentile(share, counts, bounds);
    return seconds === undefined
      ? "–"
      : `${seconds === bounds.at(-1) ? "≥" : ""}${duration(seconds)}`;
  };
  const hottest = (/** @type {Status} */ status) =>
    [...status.temperatures].sort((a, b) => b.celsius - a.celsius).at(0);
  const heat = hottest(now);

  byId("server").textContent =
    `lodserve ${now.version} · ${now.isa} kernels · up for ${duration(now.uptime_seconds)}`;
  byId("window").textContent = before
    ? `over the last ${Math.round(recent.seconds)} s`
    : "since the start";
  byId("cores").textContent = now.core_plan.reason;
  byId("tiles").replaceChildren(
    tile(
      "Calls a second",
      rate(recent.okRate),
      `${rate(recent.failedRate)} failed`,
      steps.map(({ okRate }) => okRate),
    ),
    tile(
      "Latency, p95",
      latency(0.95, recent.counts),
      `p50 ${latency(0.5, recent.counts)}`,
      steps.map(({ counts }) => percentile(0.95, counts, bounds) ?? 0),
    ),
    tile(
      "In flight",
      `${now.in_flight}`,
      `${now.queue_depth} queued`,
      samples.map((sample) => sample.in_flight),
    ),
    tile(
      "Memory",
      byteSize(now.resident_bytes),
      now.memory_limit_bytes
        ? `system: ${byteSize(now.memory_used_bytes)} of ${byteSize(now.memory_limit_bytes)}`
        : "",
      samples.map((sample) => sample.resident_bytes),
    ),
    tile(
      "Heat",
      heat ? `${heat.celsius.toFixed(0)} °C` : "–",
      heat?.type ?? "no sensor",
      heat ? samples.map((sample) => hottest(sample)?.celsius ?? 0) : [],
    ),
  );

  const calls = recent.targets.map(({ name, okRate, failedRate, counts, total }) => [
    name,
    rate(okRate),
    rate(failedRate),
    ...[0.5, 0.95, 0.99].map((share) => latency(share, counts)),
    total.ok.toLocaleString(),
    total.failed.toLocaleString(),
  ]);
  byId("calls").replaceChildren(
    calls.length
      ? table(["Target", "OK/s", "Failed/s", "p50", "p95", "p99", "All OK", "All failed"], calls)
      : note("No target has been called yet."),
  );

  const workers = recent.workers.map(({ name, cpu, pinned, pin_error, jobs, busy }) => [
    name,
    el("span", { className: "share" }, bar(busy), percent(busy)),
    `${cpu}`,
    pinned ? "yes" : pin_error || "no",
    jobs.toLocaleString(),
  ]);
  byId("workers").replaceChildren(table(["Worker", "Busy", "CPU", "Pinned", "Jobs"], workers));

  // The list is left alone while it holds, so that an error can be selected and copied.
  if (shownPipelines === (shownPipelines = JSON.stringify(now.pipelines))) return;
  byId("pipelines").replaceChildren(
    ...(now.pipelines.length
      ? now.pipelines.map(pipeline)
      : [note("There are none. Serve a folder of them with --pipelines.")]),
  );
}

/**
 * @param {string} title
 * @param {string} figure
 * @param {string} detail
 * @param {number[]} history
 */
function tile(title, figure, detail, history) {
  const top = 1.15 * Math.max(...history, 1e-9);
  const points = history.map((value, index) => `${index},${1 - (0.95 * value) / top - 0.03}`);
  const last = Math.max(history.length - 1, 1);
  const lines =
    history.length > 1
      ? [
          svg("polygon", { points: `0,1 ${points.join(" ")} ${last},1` }),
          svg("polyline", { points: points.join(" ") }),
        ]
      : [];
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${last} 1`, preserveAspectRatio: "none", "aria-hidden": "true" },
    ...lines,
  );
  return el(
    "section",
    { className: "card tile" },
    el("h2", {}, title),
    el("strong", {}, figure),
    note(detail),
    chart,
  );
}

/** @param {PipelineStatus} status */
function pipeline({ name, ready, error, version, loaded_at, warnings, resident_bytes }) {
  const [state, tone] = ready
    ? error
      ? ["old version serves", "warning"]
      : ["ready", ""]
    : error
      ? ["broken", "bad"]
      : ["loading", "warning"];
  const facts = `version ${version} · ${byteSize(resident_bytes)} · loaded ${new Date(1000 * loaded_at).toLocaleString()}`;
  return el(
    "div",
    { className: "pipeline" },
    el("h3", {}, name),
    el("span", { className: `badge ${tone}` }, state),
    note(ready ? facts : ""),
    ...(error ? [el("p", { className: "alert" }, error)] : []),
    ...warnings.map((text) => el("p", { className: "alert warning" }, text)),
  );
}
