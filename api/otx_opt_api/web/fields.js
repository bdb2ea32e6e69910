// Labelled inputs with a place for their errors, and those that a JSON schema describes.

import { el, errorLine } from "./dom.js";

let count = 0;

/** `name` is what the service calls the field when it finds fault with it. */
export function field(name, label, input, help = "", shown = input) {
  const id = (input.id = `field-${++count}`);
  const errors = Object.assign(errorLine(), { id: `${id}-error` });
  input.setAttribute("aria-describedby", `${id}-help ${id}-error`);
  const hint = el("small", { id: `${id}-help` }, help);
  return el("div", { class: "field", "data-name": name }, el("label", { for: id }, label), shown, hint, errors);
}

export function showErrors(form, errors, fallback) {
  for (const line of form.querySelectorAll(".error")) line.textContent = "";
  for (const input of form.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
  const boxes = [...form.querySelectorAll("[data-name]")];
  for (const { field: name, message } of errors) {
    const named = (box) => `${name}.`.startsWith(`${box.dataset.name}.`) || message.startsWith(`${box.dataset.key}:`);
    const box = boxes.find(named);
    const line = box?.querySelector(":scope > .error") ?? fallback;
    line.append(line.textContent && "\n", message.replace(/^[\w.]+: /, ""));
    if (box) document.getElementById(box.querySelector("label").htmlFor).ariaInvalid = "true";
    box?.closest("details")?.setAttribute("open", "");
  }
  form.querySelector("[aria-invalid]")?.focus();
}

const title = (key) => key[0].toUpperCase() + key.slice(1).replaceAll("_", " ");

/** A fieldset for each group of options, and a function that gives the values that were changed. */
export function schemaGroups(schema, leftOut) {
  const resolved = (part) => ({ ...(part.$ref && schema.$defs[part.$ref.split("/").pop()]), ...part });
  const readers = {};
  const groups = Object.entries(schema.properties).map(([group, described]) => {
    const fields = Object.entries(resolved(described).properties ?? {})
      .filter(([key]) => !leftOut.includes(`${group}.${key}`))
      .map(([key, option]) => {
        const [input, read] = inputFor(resolved(option), resolved);
        readers[`${group}.${key}`] = read;
        const box = field(`hyperparameters.${group}.${key}`, title(key), input, option.description);
        box.dataset.key = `${group}.${key}`;
        return box;
      });
    return [group, fields.length > 0 && el("fieldset", {}, el("legend", {}, title(group)), el("div", { class: "grid" }, fields))];
  });
  const values = () => Object.entries(readers).map(([key, read]) => [key, read()]);
  return [Object.fromEntries(groups), () => Object.fromEntries(values().filter(([, value]) => value !== undefined))];
}

function inputFor(option, resolved) {
  const kinds = (option.anyOf ?? [option]).map(resolved).filter((each) => each.type !== "null");
  const choices = kinds.length === 1 && (kinds[0].type === "boolean" ? [true, false] : kinds[0].enum);
  const shown = (value) => (typeof value === "boolean" ? (value ? "yes" : "no") : String(value));
  if (choices) {
    const usual = el("option", {}, option.default == null ? "default" : `default (${shown(option.default)})`);
    const select = el("select", {}, usual, choices.map((each) => el("option", {}, shown(each))));
    return [select, () => choices[select.selectedIndex - 1]];
  }
  const isText = kinds.every((each) => each.type === "string");
  const example = kinds[0].type === "object" ? "a JSON object" : kinds[0].items?.$ref && "a JSON list";
  const input = el("input", { placeholder: option.default == null ? example : shown(option.default) });
  return [input, () => (input.value.trim() === "" ? undefined : isText ? input.value.trim() : typed(input.value))];
}

/** What is not JSON goes as text, and the service says what it expected. */
export function typed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text.trim();
  }
}
