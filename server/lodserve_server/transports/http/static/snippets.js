// A call as a curl command and as a Python program. Neither holds the token itself.
import { bodyOf, pathOf } from "./api.js";
import { token } from "./token.js";

/** @param {Call} call */
const urlOf = (call) => new URL(pathOf(call), location.href).href;

/** @param {string} word */
const shell = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

/** @param {string} text JSON's escapes are Python's too. */
const string = (text) => JSON.stringify(text);

/** @param {string} json Its numbers stay as typed, since 1.0 and 1 differ in dtype. */
function literal(json) {
  /** @type {Record<string, string>} */
  const words = { true: "True", false: "False", null: "None" };
  return json.replace(
    /"(?:[^"\\]|\\.)*"|true|false|null/g,
    (word) => words[word] ?? string(JSON.parse(word)),
  );
}

/** @param {Call} call */
export function asCurl(call) {
  const body = bodyOf(call);
  const lines = [`curl ${shell(urlOf(call))}`];
  if (token()) lines.push('-H "Authorization: Bearer $LODSERVE_TOKEN"');
  if (call.session) lines.push(`-H ${shell(`Lodserve-Session: ${call.session}`)}`);
  if ("file" in body) {
    lines.push(`--data-binary ${shell(`@${body.file.name}`)}`);
  } else if ("json" in body) {
    lines.push("-H 'Content-Type: application/json'", `--data-binary ${shell(body.json)}`);
  } else {
    for (const [name, value] of body.form) {
      // Without the double quotes, curl ends a file's name at a comma or a semicolon.
      lines.push(
        value instanceof File
          ? `-F ${shell(`${name}=@${string(value.name)}`)}`
          : `--form-string ${shell(`${name}=${value}`)}`,
      );
    }
  }
  return lines.join(" \\\n  ");
}

/** @param {Call} call */
export function asPython(call) {
  const body = bodyOf(call);
  const opened = (/** @type {File} */ file) => `open(${string(file.name)}, "rb")`;
  const lines = [string(urlOf(call))];
  const headers = [];
  if (token()) headers.push('"Authorization": "Bearer " + os.environ["LODSERVE_TOKEN"]');
  if (call.session) headers.push(`"Lodserve-Session": ${string(call.session)}`);
  if (headers.length) lines.push(`headers={${headers.join(", ")}}`);
  if ("file" in body) {
    lines.push(`data=${opened(body.file)}`);
  } else if ("json" in body) {
    lines.push(`json=${literal(body.json)}`);
  } else {
    const parts = body.form.map(
      ([name, value]) =>
        `${string(name)}: ${value instanceof File ? opened(value) : `(None, ${string(value)})`}`,
    );
    lines.push(`files={${parts.join(", ")}}`);
  }
  return [
    ...(token() ? ["import os"] : []),
    "import requests\n",
    "reply = requests.post(",
    ...lines.map((line) => `    ${line},`),
    ")",
    "print(reply.json())",
  ].join("\n");
}
