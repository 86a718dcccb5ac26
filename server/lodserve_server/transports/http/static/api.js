// Requests to the server. Paths are relative, so the console also works behind a proxy's prefix.
import { askForToken, token } from "./token.js";

export class ServerError extends Error {
  /**
   * @param {string} message
   * @param {number} status HTTP's, or 0 if there was no answer.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} path
 * @param {RequestInit} options
 * @returns {Promise<any>}
 */
async function request(path, options = {}) {
  const headers = new Headers(options.headers);
  if (token()) headers.set("Authorization", `Bearer ${token()}`);
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError("The server does not answer.", 0);
  });
  if (response.ok) return response.json();
  if (response.status === 401 && (await askForToken())) return request(path, options);
  // A proxy's error page is not JSON.
  const body = await response.json().catch(() => ({}));
  throw new ServerError(body.error ?? `The server answered ${response.status}.`, response.status);
}

/** @returns {Promise<Target[]>} */
export const fetchTargets = async () => (await request("v1/targets")).targets;

/** @returns {Promise<Status>} */
export const fetchStatus = () => request("v1/status", { signal: AbortSignal.timeout(10_000) });

/**
 * @param {string} name
 * @returns {Promise<Example>}
 */
export const fetchExample = (name) => request(`v1/targets/${encodeURIComponent(name)}/example`);

/** @param {Call} call */
export function pathOf({ target, attrs }) {
  const query = `${new URLSearchParams(attrs)}`.replaceAll("%2C", ",");
  return `v1/run/${encodeURIComponent(target)}${query && "?"}${query}`;
}

/**
 * Chooses the simplest body that holds the inputs.
 * @param {Call} call
 * @returns {{file: File} | {json: string} | {form: Call["inputs"]}}
 */
export function bodyOf({ inputs }) {
  if (inputs.every(([, value]) => typeof value === "string")) {
    const fields = inputs.map(([name, value]) => `${JSON.stringify(name)}: ${value}`);
    return { json: `{"inputs": {${fields.join(", ")}}}` };
  }
  const [[, first], ...others] = inputs;
  return first instanceof File && !others.length ? { file: first } : { form: inputs };
}

/**
 * @param {Call} call
 * @param {AbortSignal} signal
 * @returns {Promise<Reply>}
 */
export function run(call, signal) {
  const headers = new Headers(call.session ? { "Lodserve-Session": call.session } : {});
  const chosen = bodyOf(call);
  let body;
  if ("form" in chosen) {
    body = new FormData();
    for (const [name, value] of chosen.form) body.append(name, value);
  } else {
    body = "file" in chosen ? chosen.file : chosen.json;
    headers.set("Content-Type", "file" in chosen ? "application/octet-stream" : "application/json");
  }
  return request(pathOf(call), { method: "POST", headers, body, signal });
}
