// Controls for a target's attributes, made from its declaration.
import { byId, el, prose } from "./dom.js";

// A longer slider could not be set to a useful value.
const LONGEST_SLIDER = 1000;

/**
 * Returns a function that reads the attributes to send: those that differ from their defaults.
 * @param {AttributeSpec[]} specs
 * @param {Example["attrs"]} example
 * @param {() => void} onChange
 * @returns {() => Call["attrs"]}
 */
export function showAttributes(specs, example, onChange) {
  const controls = specs.map((spec, index) => {
    const field = fieldFor(spec, asText(example[spec.name] ?? spec.default_value));
    field.id = `attr-${index}`;
    field.setAttribute("aria-describedby", `attr-${index}-doc`);
    // Half-typed text would only bring errors, so a field reports when it is left.
    field.addEventListener("change", onChange);
    const row = el(
      "div",
      { className: "attr" },
      el("label", { htmlFor: field.id }, spec.name),
      field,
      ...sliderFor(spec, field, onChange),
      el("p", { className: "note", id: `attr-${index}-doc` }, ...prose(spec.doc)),
    );
    return { spec, field, row };
  });
  byId("attrs").replaceChildren(...controls.map(({ row }) => row));
  byId("attrs-card").hidden = !specs.length;
  return () =>
    controls.flatMap(({ spec, field }) => {
      if (field.validity.badInput) throw new Error(`${spec.name} is not a number.`);
      const text =
        field instanceof HTMLInputElement && field.type === "checkbox"
          ? `${field.checked}`
          : field.value;
      const isLeftOut = text === asText(spec.default_value) || (field.type === "number" && !text);
      return isLeftOut ? [] : [/** @type {[string, string]} */ ([spec.name, text])];
    });
}

/**
 * Writes a value as the query string takes it.
 * @param {Attribute | null} value
 */
function asText(value) {
  if (!Array.isArray(value)) return `${value ?? ""}`;
  return value.some((each) => `${each}`.includes(",")) ? JSON.stringify(value) : value.join(",");
}

/**
 * @param {AttributeSpec} spec
 * @param {string} value
 */
function fieldFor(spec, value) {
  const placeholder = spec.required ? "required" : "not set";
  if (spec.is_list) {
    const hint = spec.choices.length
      ? spec.choices.join(",")
      : { string: "a,b", bool: "true,false", int: "1,2", float: "0.5,1.5" }[spec.type];
    return el("input", {
      value,
      placeholder: `${hint},…`,
      spellcheck: false,
      autocapitalize: "off",
    });
  }
  if (spec.type === "bool" && spec.default_value !== null) {
    return el("input", { type: "checkbox", checked: value === "true" });
  }
  if (spec.type === "bool" || spec.choices.length) {
    const choices = spec.type === "bool" ? ["true", "false"] : spec.choices.map(String);
    if (spec.default_value === null || !choices.includes(value)) choices.unshift("");
    const options = choices.map((each) =>
      el("option", { value: each, selected: each === value }, each || placeholder),
    );
    return el("select", {}, ...options);
  }
  if (spec.type === "string")
    return el("input", { value, placeholder, spellcheck: false, autocapitalize: "off" });
  const step = spec.type === "int" ? "1" : "any";
  return el("input", {
    type: "number",
    min: `${spec.minimum ?? ""}`,
    max: `${spec.maximum ?? ""}`,
    step,
    value,
    placeholder,
  });
}

/**
 * A threshold is declared without bounds, since scores may be logits, but most lie from 0 to 1.
 * @param {AttributeSpec} spec
 * @param {HTMLInputElement | HTMLSelectElement} field
 * @param {() => void} onChange
 */
function sliderFor(spec, field, onChange) {
  if (field.type !== "number") return [];
  const start = Number(field.value);
  const isShare =
    spec.type === "float" && /thresh|score|conf|iou/i.test(spec.name) && start >= 0 && start <= 1;
  const min = isShare ? Math.max(spec.minimum ?? 0, 0) : spec.minimum;
  const max = isShare ? Math.min(spec.maximum ?? 1, 1) : spec.maximum;
  if (min === null || max === null || max <= min || max - min > LONGEST_SLIDER) return [];
  const step = spec.type === "int" ? 1 : 10 ** Math.floor(Math.log10((max - min) / 100));
  const slider = el("input", {
    type: "range",
    min: `${min}`,
    max: `${max}`,
    step: `${step}`,
    value: `${start}`,
  });
  slider.setAttribute("aria-label", spec.name);
  slider.oninput = () => {
    field.value = slider.value;
    onChange();
  };
  field.addEventListener("input", () => (slider.value = field.value));
  return [slider];
}
