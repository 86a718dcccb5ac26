// What the server did between two of its status replies.

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/**
 * Estimates a percentile as Prometheus does: linear in a bucket, and capped at the last bound.
 * @param {number} share
 * @param {number[]} counts
 * @param {number[]} bounds
 */
export function percentile(share, counts, bounds) {
  let rank = share * sum(counts);
  if (!rank) return undefined;
  for (const [bucket, upper] of bounds.entries()) {
    const lower = bounds[bucket - 1] ?? 0;
    if (rank <= counts[bucket]) return lower + ((upper - lower) * rank) / counts[bucket];
    rank -= counts[bucket];
  }
  return bounds.at(-1);
}

/**
 * @param {Status | undefined} before Without it, the figures cover the time since the start.
 * @param {Status} now
 */
export function activity(before, now) {
  const seconds = Math.max(now.uptime_seconds - (before?.uptime_seconds ?? 0), 1e-9);
  const totals = (/** @type {TargetStats | undefined} */ stats) => {
    const { OK = 0, ...failed } = stats?.requests ?? {};
    return { ok: OK, failed: sum(Object.values(failed)) };
  };
  const targets = now.targets.map((stats) => {
    const earlier = before?.targets.find(({ target }) => target === stats.target);
    const [old, total] = [totals(earlier), totals(stats)];
    return {
      name: stats.target,
      total,
      okRate: Math.max(total.ok - old.ok, 0) / seconds,
      failedRate: Math.max(total.failed - old.failed, 0) / seconds,
      counts: stats.duration_counts.map((count, bucket) =>
        Math.max(count - (earlier?.duration_counts[bucket] ?? 0), 0),
      ),
    };
  });
  const workers = now.workers.map((worker) => {
    const earlier = before?.workers.find(({ name }) => name === worker.name);
    return {
      ...worker,
      busy: Math.min((worker.busy_seconds - (earlier?.busy_seconds ?? 0)) / seconds, 1),
    };
  });
  return {
    seconds,
    targets,
    workers,
    okRate: sum(targets.map(({ okRate }) => okRate)),
    failedRate: sum(targets.map(({ failedRate }) => failedRate)),
    counts:
      targets[0]?.counts.map((_, bucket) => sum(targets.map(({ counts }) => counts[bucket]))) ?? [],
  };
}
