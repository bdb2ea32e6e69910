// The form that starts a job. It is built once, so that an upload goes on while another view is shown.

import { get, newest, start } from "./api.js";
import { el, errorLine, fill, keepFresh, whenChanged } from "./dom.js";
import { BUDGET, loadDraft, openDraft, requestFrom, saveDraft, takesPreset } from "./draft.js";
import { clearErrors, field, showErrors, textFileField } from "./fields.js";
import { optionGroups } from "./options.js";
import { uploadField } from "./upload_field.js";

let draft = loadDraft();
let built;

addEventListener("draft", ({ detail }) => {
  saveDraft((draft = detail));
  built = undefined;
  if (location.hash === "#/new") dispatchEvent(new Event("hashchange"));
  else location.hash = "#/new";
});

export async function newJobView(signal) {
  built ??= newForm(draft, ...(await Promise.all([get("/tasks"), get("/presets")])));
  const [{ form, showUploads }, trouble] = [built, errorLine()];
  await keepFresh(signal, trouble, async () => {
    showUploads((await Promise.all([newest("/datasets"), newest("/weights")])).map(({ items }) => items));
    return 3;
  });
  return [el("h1", {}, "New job"), el("p", { class: "muted" }, "Get the fastest model that keeps your accuracy budget."), trouble, form];
}

const grid = (...fields) => el("div", { class: "grid" }, fields);

function newForm(draft, tasks, presets) {
  const inputs = {};

  function bound(key, input) {
    const property = input.type === "checkbox" ? "checked" : "value";
    input[property] = draft[key] ?? "";
    input.addEventListener("input", () => (draft[key] = input[property]));
    return (inputs[key] = input);
  }

  /** As if the user had typed it. */
  function take(key, value) {
    inputs[key].value = value;
    clearErrors(form);
    inputs[key].dispatchEvent(new Event("input", { bubbles: true }));
  }

  function onChoice(stored) {
    // Plain images say nothing about the task. A graph's own task outranks what the data was read for.
    const told = weights.chosen()?.task ?? (stored?.classes?.length > 0 && stored.task);
    if (told && told !== draft.task) take("task", told);
    for (const name of ["model", "weights", "dataset", "labels"]) clearErrors(form.querySelector(`[data-name=${name}]`));
    showWhatApplies();
  }

  function keepFile(key) {
    return (file) => {
      draft[key] = file;
      showWhatApplies();
    };
  }

  const text = (key, attributes = {}) => bound(key, el("input", { autocapitalize: "off", spellcheck: "false", ...attributes }));
  const choice = (key, items) => bound(key, el("select", {}, items.map(({ name }) => el("option", {}, name))));
  const [dataset, weights] = ["dataset", "weights"].map((kind) => uploadField(kind, draft, onChoice, take));
  const unlabelled = uploadField("unlabelled", draft, () => showWhatApplies(), take);
  const taskField = field("task", "Task", choice("task", tasks));
  const presetField = field("preset", "Preset", choice("preset", presets));
  const model = text("model", { list: "models", placeholder: "timm:resnet18.a1_in1k" });
  const modelField = field("model", "Model", model, "timm:, torchvision:, smp: or hf:, or an earlier job's id.");
  const argsField = field("recipe_args", "Recipe arguments", text("recipe_args", { placeholder: "a=1,b=2" }));
  const [models, upFront, more] = [el("datalist", { id: "models" }), el("div"), el("div")];
  const fallback = el("div", {}, errorLine());
  const startButton = el("button", { class: "primary" }, "Start the job");
  const isGraph = () => ["onnx", "openvino"].includes(weights.chosen()?.format);
  let options;

  const showTask = whenChanged((name) => {
    const task = tasks.find((each) => each.name === name) ?? tasks[0];
    options = optionGroups(task, draft);
    fill(taskField.querySelector("small"), task.description);
    dataset.readAgain();
    const suggest = (names) => name === draft.task && fill(models, names.map((value) => el("option", { value })));
    get(`/tasks/${encodeURIComponent(name)}/models`).then(suggest, () => fill(models));
  });

  // A graph does not say how its images are prepared, so those options come first.
  const placeOptions = whenChanged(([, preprocessingFirst]) => {
    const { task_options, preprocessing, ...others } = options.groups;
    fill(upFront, task_options, preprocessingFirst && preprocessing);
    fill(more, !preprocessingFirst && preprocessing, Object.values(others));
  });

  function showWhatApplies() {
    showTask(draft.task);
    placeOptions([draft.task, isGraph() && !weights.chosen().task]);
    options.showThoseThatApply(isGraph());
    modelField.hidden = isGraph();
    argsField.hidden = !draft.recipe;
    inputs.preset.hidden = !takesPreset(draft);
    const described = presets.find((each) => each.name === draft.preset)?.description;
    fill(presetField.querySelector("small"), takesPreset(draft) ? described : `None: ${draft.recipe.name}, under More options, runs in its place.`);
    saveDraft(draft);
  }

  function oninput({ target }) {
    const box = target.closest(".field");
    if (box && !box.querySelector(".drop")) clearErrors(box);
    if (target === model) clearErrors(weights.box);
    clearErrors(fallback);
    showWhatApplies();
  }

  async function onsubmit(event) {
    event.preventDefault();
    Object.assign(startButton, { disabled: true, textContent: "Checking…" });
    clearErrors(form);
    try {
      const areReady = await Promise.all([dataset, weights, unlabelled].map((each) => each.isReady()));
      if (areReady.every(Boolean)) await start("/jobs", requestFrom(draft, options.values(), !isGraph()));
      else form.querySelector("[aria-invalid]")?.focus();
    } catch (error) {
      showErrors(form, error.errors?.length ? error.errors : [{ field: "", message: error.message }], fallback, take);
    }
    Object.assign(startButton, { disabled: false, textContent: "Start the job" });
  }

  const form = el(
    "form",
    { onsubmit, oninput },
    el("section", {}, grid(dataset.box, weights.box)),
    el("section", {}, grid(taskField, modelField), models, upFront),
    el(
      "section",
      {},
      grid(
        presetField,
        field(`hyperparameters.${BUDGET}`, "Accuracy budget", text("budget", { placeholder: "1", inputmode: "decimal" }), "The points that the model may lose, of 100."),
        field("time_limit", "Time limit", text("time_limit", { placeholder: "30m" }), "Minutes, or such as 90s or 1h30m."),
        field("name", "Name", text("name", { maxlength: 100 }), "Optional, for the list of jobs."),
      ),
    ),
    el(
      "details",
      { class: "panel", open: Boolean(draft.recipe || draft.labels || draft.unlabelled || Object.values(draft.options).some(Boolean)) },
      el("summary", {}, "More options"),
      el(
        "fieldset",
        {},
        grid(
          unlabelled.box,
          textFileField("labels", "Labels", "The model's classes in order, a line each.", draft.labels, keepFile("labels")),
          textFileField("recipe", "Recipe", "In place of the preset: ours, SparseML's, OTX's or MASE's.", draft.recipe, keepFile("recipe")),
          argsField,
          field("post_training_only", "Never train", bound("post_training_only", el("input", { type: "checkbox" }))),
          field("worker_label", "Worker label", text("worker_label"), "Run only on a worker that has it."),
        ),
      ),
      more,
    ),
    fallback,
    el("p", { class: "row" }, startButton, el("button", { type: "button", onclick: () => openDraft() }, "Clear the form")),
  );
  const showUploads = whenChanged(([datasets, weightFiles]) => {
    for (const each of [dataset, unlabelled]) each.update(datasets);
    weights.update(weightFiles);
    showWhatApplies();
  });
  return { form, showUploads };
}
