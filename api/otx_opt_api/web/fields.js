// Labelled inputs with a place for their errors.

import { el, errorLine } from "./dom.js";

let count = 0;

export const sentenceCase = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const titled = (key) => sentenceCase(key.replaceAll("_", " "));

/** `name` is what the service calls the field when it finds fault with it. */
export function field(name, label, input, help = "", shown = input) {
  const id = (input.id = `field-${++count}`);
  const errors = Object.assign(errorLine(), { id: `${id}-error` });
  input.setAttribute("aria-describedby", `${id}-help ${id}-error`);
  const hint = el("small", { id: `${id}-help` }, help);
  return el("div", { class: "field", "data-name": name }, el("label", { for: id }, label), shown, hint, errors);
}

/** The service names options by their keys, and the page by their labels. */
export const inPageWords = (message) =>
  message
    .replace(/\b(?:preprocessing|task_options|learning_parameters|job)\.([a-z_]+)=(\S*\w)/g, (_, key, value) => `${titled(key)} to ${value}`)
    .replace(/\b(?:preprocessing|task_options|learning_parameters|job)\.([a-z]+_[a-z_]+|mean|std|resize|metric)\b/g, (_, key) => titled(key));

export function clearErrors(within) {
  for (const line of within.querySelectorAll(".error")) line.replaceChildren();
  for (const input of within.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
}

/** `take` applies a suggestion, which gives values for other fields. */
export function showError(box, { message, suggestions = [] }, take) {
  const line = box.querySelector(":scope > .error");
  const words = message.replace(/^[\w.]+: /, "").replace(/^\w+ is required/, "This is required");
  line.append(el("span", {}, sentenceCase(inPageWords(words))));
  for (const each of suggestions) {
    const [[name, value]] = Object.entries(each);
    line.append(el("button", { type: "button", onclick: () => take(name, value) }, `Use ${name === "task" ? "the task " : ""}${value}`));
  }
  const input = document.getElementById(box.querySelector(":scope > label")?.htmlFor);
  if (input) input.ariaInvalid = "true";
  box.closest("details")?.setAttribute("open", "");
}

/** An error goes beside its field, or else into `fallback`. */
export function showErrors(form, errors, fallback, take) {
  const boxes = [...form.querySelectorAll("[data-name]")].filter((box) => !box.closest("[hidden]"));
  for (const error of errors) {
    const isNamed = ({ dataset: { name } }) => `${error.field}.`.startsWith(`${name}.`);
    const box = boxes.find(isNamed);
    showError(box ?? fallback, box ? error : { message: error.message.replace(/^([\w.]+): /, "$1, ") }, take);
  }
  form.querySelector("[aria-invalid]")?.focus();
}

/** What is not JSON goes as text, and the service says what it expected. */
export function typed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return /^-?\d+,\d+$/.test(text.trim()) && Number(text.split(",")[0]) === 0 ? Number(text.replace(",", ".")) : text.trim();
  }
}

/** A small text file, which is kept as its name and its content. `onChange` gets both, or nothing once it is removed. */
export function textFileField(name, label, help, kept, onChange) {
  const input = el("input", { type: "file", onchange: async () => input.files.length && set(await read(input.files[0])) });
  const remove = el("button", { type: "button", "aria-label": `Remove the ${name} file`, onclick: () => set(undefined) }, "Remove");
  const [fileName, chosen] = [el("b"), el("div", { class: "row" })];
  chosen.append(fileName, remove);

  async function read(file) {
    // Unlike file.text(), a FileReader follows a byte order mark.
    const reader = new FileReader();
    await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsText(file));
    return { name: file.name, text: reader.result ?? "" };
  }

  function show(file) {
    fileName.textContent = file?.name;
    [chosen.hidden, input.hidden, input.value] = [!file, Boolean(file), ""];
  }

  function set(file) {
    show(file);
    clearErrors(box);
    onChange(file);
  }

  const box = field(name, label, input, help, [input, chosen]);
  show(kept);
  return box;
}
