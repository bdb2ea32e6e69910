// What the form holds. It outlasts a reload and signing in again, and the request is made from it alone.

import { typed } from "./fields.js";

export const BUDGET = "nncf_optimization.maximal_accuracy_degradation";
const EMPTY = { task: "classification", preset: "nncf_quantization", options: {} };

export const loadDraft = () => ({ ...structuredClone(EMPTY), ...JSON.parse(localStorage.getItem("draft")) });

export function saveDraft(draft) {
  try {
    localStorage.setItem("draft", JSON.stringify(draft));
  } catch {
    // A very large recipe does not fit, and is then kept only while the page is open.
  }
}

/** Puts another draft in the form, and shows it. */
export function openDraft(draft = EMPTY) {
  dispatchEvent(new CustomEvent("draft", { detail: structuredClone(draft) }));
}

/** An OTX config has a part for each preset. Any other recipe takes the preset's place. */
export const takesPreset = ({ recipe }) => !recipe || recipe.text.includes('"order_of_parts"');

/** `options` are the texts of those that the form shows. */
export function requestFrom(draft, options, takesModel) {
  const text = (key) => draft[key]?.trim() || undefined;
  const limit = text("time_limit")?.replace(",", ".");
  return {
    name: text("name"),
    task: draft.task,
    dataset: draft.dataset || draft.unlabelled || undefined,
    unlabelled: draft.unlabelled || undefined,
    weights: draft.weights || undefined,
    model: takesModel ? text("model") : undefined,
    preset: takesPreset(draft) ? draft.preset : undefined,
    recipe: draft.recipe?.content ?? draft.recipe?.text,
    recipe_args: draft.recipe && text("recipe_args") && typed(draft.recipe_args),
    labels: draft.labels?.text.split(/[\r\n]+/).filter(Boolean),
    time_limit: /^[\d.]+$/.test(limit) ? `${limit}m` : limit,
    post_training_only: Boolean(draft.post_training_only),
    worker_label: text("worker_label"),
    hyperparameters: { ...options, ...(text("budget") && { [BUDGET]: typed(draft.budget.replace(",", ".")) }) },
  };
}

const asText = (value) => (value == null ? "" : typeof value === "string" ? value : JSON.stringify(value));

/** By `group.key`, however they were nested. */
function flattened(hyperparameters = {}) {
  const flat = {};
  for (const [name, value] of Object.entries(hyperparameters)) {
    const [group, key, ...deeper] = name.split(".");
    if (group === "recipe" || deeper.length) {
      const [place, rest] = group === "recipe" ? [group, name.slice(group.length + 1)] : [`${group}.${key}`, deeper.join(".")];
      flat[place] = { ...flat[place], ...(rest ? { [rest]: value } : value) };
    } else if (key) flat[name] = value;
    else Object.assign(flat, flattened(Object.fromEntries(Object.entries(value).map(([own, each]) => [`${group}.${own}`, each]))));
  }
  return flat;
}

/** From a job that was started in any way. */
export function draftOf(job) {
  const { request } = job;
  const { recipe: changes, [BUDGET]: budget, ...options } = flattened(request.hyperparameters);
  const given = request.recipe ?? (changes?.name && changes);
  const recipe = given && { name: `The recipe ${job.preset ?? ""}`, text: asText(given), content: typeof given === "string" ? undefined : given };
  const seconds = (request.time_limit ?? options["job.time_limit"]) && job.time_limit;
  if (changes && changes !== given && Object.keys(changes).length) options.recipe = changes;
  return {
    ...Object.fromEntries(["name", "model", "weights", "unlabelled", "recipe_args", "worker_label"].map((key) => [key, asText(request[key])])),
    task: job.task,
    dataset: request.dataset === request.unlabelled ? "" : request.dataset,
    preset: request.preset ?? (recipe ? EMPTY.preset : job.preset),
    budget: asText(job.kind === "pick" ? job.budget : budget),
    time_limit: seconds ? (seconds % 60 ? `${seconds}s` : `${seconds / 60}m`) : asText(request.time_limit),
    post_training_only: request.post_training_only,
    recipe,
    labels: request.labels && { name: `${request.labels.length} classes`, text: request.labels.join("\n") },
    options: Object.fromEntries(Object.entries(options).map(([key, value]) => [key, asText(value)])),
  };
}
