// The options that a task's JSON schema describes, each shown only where it applies.

import { el } from "./dom.js";
import { BUDGET, takesPreset } from "./draft.js";
import { field, titled, typed } from "./fields.js";

// The main fields stand for these.
const LEFT_OUT = [BUDGET, "job.preset", "job.time_limit", "nncf_optimization.enable_quantization", "nncf_optimization.enable_pruning"];
const GROUPS = { pot_parameters: "Quantization", learning_parameters: "Training" };

const may = (draft, ...presets) => !takesPreset(draft) || presets.includes(draft.preset);
const pads = ({ draft }) => !["crop", "stretch"].includes(draft.options["preprocessing.resize"]);
// By group or by key.
const APPLIES = {
  pot_parameters: ({ draft }) => !takesPreset(draft) || draft.preset !== "nncf_pruning",
  learning_parameters: ({ draft }) => !draft.post_training_only,
  "job.cascade": ({ draft }) => draft.task === "classification" && may(draft, "fastest"),
  "job.original_interface": ({ isGraph }) => isGraph,
  "job.objective": ({ draft }) => draft.options["job.runtime"] !== "onnxruntime",
  "preprocessing.crop_pct": ({ draft, task }) => task.resizes.includes("crop") && draft.options["preprocessing.resize"] !== "letterbox",
  "preprocessing.pad_value": pads,
  "preprocessing.pad_position": pads,
};

/** What is typed goes into `draft.options`, and so is still there when the task changes. */
export function optionGroups(task, draft) {
  const schema = task.options_schema;
  const resolved = (part) => ({ ...(part.$ref && schema.$defs[part.$ref.split("/").pop()]), ...part });
  const shown = [];

  function fieldFor(key, label, option) {
    const [input, read] = inputFor(key === "preprocessing.resize" ? { enum: task.resizes } : resolved(option), resolved);
    input.value = draft.options[key] ?? "";
    input.addEventListener("input", () => (draft.options[key] = input.value));
    const box = field(`hyperparameters.${key}`, label, input, option.description);
    shown.push({ key, box, read: () => (input.value.trim() ? read(input.value) : undefined) });
    return box;
  }

  const groups = {};
  for (const [group, described] of Object.entries(schema.properties)) {
    const own = Object.entries(resolved(described).properties ?? {}).filter(([key]) => !LEFT_OUT.includes(`${group}.${key}`));
    const fields = own.map(([key, option]) => fieldFor(`${group}.${key}`, key === "preset" ? "Activations" : titled(key), option));
    if (group === "recipe") fields.push(fieldFor(group, "Changes to the stages", described));
    if (fields.length) groups[group] = el("fieldset", {}, el("legend", {}, GROUPS[group] ?? titled(group)), el("div", { class: "grid" }, fields));
  }

  function showThoseThatApply(isGraph) {
    const applies = (name) => APPLIES[name]?.({ draft, task, isGraph }) ?? true;
    for (const [group, fieldset] of Object.entries(groups)) fieldset.hidden = !applies(group);
    for (const { key, box } of shown) box.hidden = !applies(key) || !applies(key.split(".")[0]);
  }

  const values = () => Object.fromEntries(shown.filter(({ box }) => !box.hidden).map(({ key, read }) => [key, read()]));
  return { groups, showThoseThatApply, values };
}

function inputFor(option, resolved) {
  const kinds = (option.anyOf ?? [option]).map(resolved).filter((each) => each.type !== "null");
  const choices = kinds.length === 1 && (kinds[0].type === "boolean" ? [true, false] : kinds[0].enum);
  const shown = (value) => (typeof value === "boolean" ? (value ? "yes" : "no") : String(value));
  if (choices) {
    const usual = el("option", { value: "" }, option.default == null ? "default" : `default (${shown(option.default)})`);
    return [el("select", {}, usual, choices.map((each) => el("option", { value: String(each) }, shown(each)))), typed];
  }
  const isText = kinds.every((each) => each.type === "string");
  const example = kinds[0].type === "object" ? "a JSON object" : kinds[0].items?.$ref && "a JSON list";
  return [el("input", { placeholder: option.default == null ? example : shown(option.default) }), isText ? (text) => text.trim() : typed];
}
