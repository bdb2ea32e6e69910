// The form that starts a job.

import { call, get } from "./api.js";
import { el, errorLine, fill } from "./dom.js";
import { field, schemaGroups, showErrors, typed } from "./fields.js";
import { uploadField } from "./uploads.js";

const BUDGET = "nncf_optimization.maximal_accuracy_degradation";
// The main fields stand for these.
const LEFT_OUT = [BUDGET, "job.preset", "job.time_limit", "nncf_optimization.enable_quantization", "nncf_optimization.enable_pruning"];

export async function newJobView() {
  const [tasks, presets] = await Promise.all([get("/tasks"), get("/presets")]);
  const choice = (items, value, onchange) =>
    Object.assign(el("select", { onchange }, items.map(({ name }) => el("option", {}, name))), { value });
  const task = choice(tasks, "classification", () => showTask());
  const preset = choice(presets, "nncf_quantization", () => showPreset());
  const model = el("input", { list: "models", placeholder: "timm:resnet18.a1_in1k", autocapitalize: "off", spellcheck: "false" });
  const budget = el("input", { placeholder: "1", inputmode: "decimal" });
  const limit = el("input", { placeholder: "30m" });
  const [recipe, labels] = [el("input", { type: "file" }), el("input", { type: "file" })];
  const recipeArgs = el("input", { placeholder: "a=1,b=2" });
  const [models, own, more, errors] = [el("datalist", { id: "models" }), el("div"), el("div"), errorLine()];
  const start = el("button", { class: "primary" }, "Start the job");
  const [dataset, weights] = await Promise.all([
    uploadField("dataset", () => task.value, () => {}),
    uploadField("weights", () => task.value, () => showWeights()),
  ]);
  const [taskField, presetField] = [field("task", "Task", task), field("preset", "Preset", preset)];
  let readOptions;

  function showTask() {
    const { name, description, options_schema } = tasks.find((each) => each.name === task.value);
    const [{ task_options, ...others }, read] = schemaGroups(options_schema, LEFT_OUT);
    readOptions = read;
    fill(taskField.querySelector("small"), description);
    fill(own, task_options);
    fill(more, Object.values(others));
    dataset.list();
    const suggest = (names) => name === task.value && fill(models, names.map((value) => el("option", { value })));
    get(`/tasks/${encodeURIComponent(name)}/models`).then(suggest, () => fill(models));
  }

  function showWeights() {
    const chosen = weights.chosen();
    model.disabled = ["onnx", "openvino"].includes(chosen?.format);
    if (chosen?.task && chosen.task !== task.value) {
      task.value = chosen.task;
      showTask();
    }
  }

  function showPreset() {
    fill(presetField.querySelector("small"), presets.find((each) => each.name === preset.value).description);
  }

  async function request() {
    const recipeText = await recipe.files[0]?.text();
    // An OTX config has a part for each preset. Any other recipe takes the preset's place.
    const takesPreset = recipeText === undefined || recipeText.includes('"order_of_parts"');
    return {
      task: task.value,
      dataset: dataset.chosen()?.id,
      weights: weights.chosen()?.id,
      model: (!model.disabled && model.value.trim()) || undefined,
      preset: takesPreset ? preset.value : undefined,
      recipe: recipeText,
      recipe_args: recipeArgs.value.trim() || undefined,
      labels: (await labels.files[0]?.text())?.split(/[\r\n]+/).filter(Boolean),
      time_limit: limit.value.trim() || undefined,
      hyperparameters: { ...readOptions(), ...(budget.value.trim() && { [BUDGET]: typed(budget.value.replace(",", ".")) }) },
    };
  }

  async function onsubmit(event) {
    event.preventDefault();
    start.disabled = true;
    try {
      await Promise.all([dataset.settled(), weights.settled()]);
      const job = await (await call("/jobs", { method: "POST", json: await request() })).json();
      location.hash = `#/jobs/${job.id}`;
    } catch (error) {
      showErrors(form, error.errors?.length ? error.errors : [{ field: "", message: error.message }], errors);
    }
    start.disabled = false;
  }

  const grid = (...fields) => el("div", { class: "grid" }, fields);
  const form = el(
    "form",
    { onsubmit },
    el("section", {}, grid(taskField, field("model", "Model", model, "timm:, torchvision:, smp: or hf:, or an earlier job's id.")), models),
    el("section", {}, grid(dataset.box, weights.box), own),
    el(
      "section",
      {},
      grid(
        presetField,
        field(`hyperparameters.${BUDGET}`, "Accuracy budget", budget, "The points that the model may lose, of 100."),
        field("time_limit", "Time limit", limit, "Such as 90s, 15m or 1h30m."),
      ),
    ),
    el(
      "details",
      { class: "panel" },
      el("summary", {}, "More options"),
      el(
        "fieldset",
        {},
        el("legend", {}, "Files"),
        grid(
          field("labels", "Labels", labels, "The model's classes in order, a line each."),
          field("recipe", "Recipe", recipe, "Ours, SparseML's, OTX's or MASE's."),
          field("recipe_args", "Recipe arguments", recipeArgs),
        ),
      ),
      more,
    ),
    errors,
    start,
  );
  showTask();
  showPreset();
  return [el("h1", {}, "New job"), el("p", { class: "muted" }, "Get the fastest model that keeps your accuracy budget."), form];
}
