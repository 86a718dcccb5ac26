// An editor for each of a target's inputs: a file chooser, lines of text, or a tensor as JSON.
import { byId, el, prose } from "./dom.js";
import { byteSize, reason } from "./format.js";

/**
 * @typedef {object} Editor
 * @property {Slot} slot
 * @property {HTMLElement} element
 * @property {() => File | string | undefined} read
 * @property {(file: File) => void} [take] Only a file chooser has it.
 */

/** @param {Slot} slot */
export const takesPhoto = (slot) => takesFile(slot) && slot.dtypes.includes("uint8");

/** @param {Slot} slot */
const takesFile = ({ dtypes }) => dtypes.includes("bytes") && !dtypes.includes("string");

/**
 * @param {Target} target
 * @param {Example["inputs"]} example
 * @param {(slot: Slot) => void} onFile
 * @returns {Editor[]}
 */
export function showInputs(target, example, onFile) {
  const editors = target.inputs.map((slot, index) => {
    if (takesFile(slot)) return fileEditor(slot, target.inputs.length > 1, onFile);
    const takesLines =
      target.kind === "pipeline" &&
      `${slot.dtypes}` === "string" &&
      slot.max_rank === 1 &&
      slot.min_lod_levels <= 1;
    const editor = (takesLines ? linesEditor : tensorEditor)(
      slot,
      `input-${index}`,
      example[slot.name],
    );
    if (takesLines || slot.optional || example[slot.name]) return editor;
    // The example was too large to edit, and so is any tensor that the target takes.
    const chooser = fileEditor(slot, true, onFile);
    editor.element.append(chooser.element);
    return { ...editor, read: () => editor.read() ?? chooser.read(), take: chooser.take };
  });
  byId("inputs").replaceChildren(...editors.map(({ element }) => element));
  return editors;
}

/**
 * @param {Slot} slot
 * @param {boolean} isNamed
 * @param {(slot: Slot) => void} onFile
 * @returns {Editor}
 */
function fileEditor(slot, isNamed, onFile) {
  /** @type {File | undefined} */
  let chosen;
  const field = el("input", {
    type: "file",
    hidden: true,
    accept: takesPhoto(slot) ? "image/*,.heic,.heif" : "",
  });
  const words = `Choose a ${takesPhoto(slot) ? "photo" : takesFile(slot) ? "file" : ".npy or JSON file"}${isNamed ? ` for ${slot.name}` : ""}`;
  const button = el("button", { type: "button", onclick: () => field.click() }, words);
  const caption = el("span", { className: "note" });
  const take = (/** @type {File} */ file) => {
    chosen = file;
    caption.textContent = `${file.name} · ${byteSize(file.size)}`;
    onFile(slot);
  };
  field.onchange = () => {
    if (field.files?.length) take(field.files[0]);
    // Otherwise choosing the same file again would do nothing.
    field.value = "";
  };
  return {
    slot,
    element: el("div", { className: "chooser" }, field, button, caption),
    read: () => chosen,
    take,
  };
}

/** @type {(slot: Slot, id: string, example: Example["inputs"][string]) => Editor} */
function linesEditor(slot, id, example) {
  const isGrouped = slot.min_lod_levels === 1;
  const hint = `A text on each line${isGrouped ? ", and a blank line between sequences" : ""}`;
  const value = [example ?? []]
    .flat()
    .flatMap(({ data }) => data)
    .join("\n");
  const { element, field } = textArea(slot, id, value, hint);
  const read = () => {
    const groups = field.value
      .split(/\n\s*\n/)
      .map((group) => group.split("\n").filter((line) => line.trim()))
      .filter((lines) => lines.length);
    if (!groups.length) return undefined;
    let end = 0;
    const lod = [[0, ...groups.map((lines) => (end += lines.length))]];
    return JSON.stringify(isGrouped ? { data: groups.flat(), lod } : groups.flat());
  };
  return { slot, element, read };
}

/** @type {(slot: Slot, id: string, example: Example["inputs"][string]) => Editor} */
function tensorEditor(slot, id, example) {
  const type = slot.dtypes.length > 3 ? "any type" : slot.dtypes.join(" or ");
  const hint = `JSON, ${type}${slot.shape.length ? ` [${slot.shape.join(", ")}]` : ""}`;
  const { element, field } = textArea(slot, id, example ? asJson(example, slot) : "", hint);
  field.classList.add("code");
  field.spellcheck = false;
  field.placeholder = '[[1, 2], [3, 4]] or {"data": [1, 2, 3], "lod": [[0, 1, 3]]}';
  const read = () => {
    try {
      if (field.value.trim()) JSON.parse(field.value);
    } catch (error) {
      throw new Error(`${slot.name} is not valid JSON: ${reason(error)}`, { cause: error });
    }
    return field.value.trim() || undefined;
  };
  return { slot, element, read };
}

/**
 * Writes a tensor with only the fields that its data leaves open.
 * @param {Tensor | Tensor[]} tensor
 * @param {Slot} slot
 * @returns {string}
 */
function asJson(tensor, slot) {
  if (Array.isArray(tensor)) return `[${tensor.map((each) => asJson(each, slot)).join(",\n ")}]`;
  const { data, dtype, shape, lod } = tensor;
  const fields = {
    ...(slot.dtypes.length > 1 && { dtype }),
    ...(shape.includes(0) && { dtype, shape }),
    ...(lod.length > 0 && { lod }),
  };
  const isBare = !Object.keys(fields).length && !slot.is_list;
  // The indentation puts a space after each comma and colon, and never a line break in a string.
  return JSON.stringify(isBare ? data : { data, ...fields }, null, 1).replace(
    /(,?)\n */g,
    (_, comma) => comma && ", ",
  );
}

/**
 * @param {Slot} slot
 * @param {string} id
 * @param {string} value
 * @param {string} hint
 */
function textArea(slot, id, value, hint) {
  const field = el("textarea", { id, value, rows: value.length > 160 ? 5 : 2 });
  field.setAttribute("aria-describedby", `${id}-hint ${id}-doc`);
  field.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) field.form?.requestSubmit();
  };
  const element = el(
    "div",
    { className: "editor" },
    el("label", { htmlFor: id }, slot.name),
    el("span", { className: "note", id: `${id}-hint` }, slot.optional ? `${hint}, optional` : hint),
    field,
    el("p", { className: "note", id: `${id}-doc` }, ...prose(slot.doc)),
  );
  return { element, field };
}
