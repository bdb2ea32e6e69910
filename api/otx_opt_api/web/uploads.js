// A place to drop a dataset or weights, or to choose an earlier upload.

import { get, upload } from "./api.js";
import { el, fill, megabytes, when } from "./dom.js";
import { field } from "./fields.js";
import { asTar, entriesOf } from "./folders.js";

const MOST_CLASSES = 30;

function describeDataset({ images, classes, splits, notes }) {
  const counts = Object.entries(splits).map(([name, count]) => `${count.toLocaleString()} ${name}`);
  return [
    el("p", {}, `${images.toLocaleString()} images (${counts.join(", ")}) ${classes.length ? `in ${classes.length} classes` : "without labels"}`),
    classes.slice(0, MOST_CLASSES).map((name, index) => el("span", { class: "chip" }, name || `class ${index}`)),
    classes.length > MOST_CLASSES && ` and ${classes.length - MOST_CLASSES} more`,
    notes.map((note) => el("p", { class: "muted" }, note)),
  ];
}

const describeWeights = ({ format, parameters, size_bytes }) =>
  el("p", {}, `${format}, ${parameters.toLocaleString()} parameters, ${megabytes(size_bytes)}`);

const KINDS = {
  dataset: { path: "/datasets", label: "Dataset", hint: "Drop a folder, or a zip or tar file", describe: describeDataset },
  weights: { path: "/weights", label: "Weights", hint: "Drop safetensors, a checkpoint, ONNX or a zipped IR", describe: describeWeights },
};

/** `task` gives the task that datasets are read for. */
export async function uploadField(kind, task, onChange) {
  const { path, label, hint, describe } = KINDS[kind];
  const known = (await get(path)).items;
  const found = el("div", { class: "found", "aria-live": "polite" });
  const select = el("select", { onchange: () => showChosen() });
  const chosen = () => known.find((each) => each.id === select.value);
  let sending = Promise.resolve();
  let failure;

  function showChosen() {
    fill(found, chosen() && describe(chosen()));
    onChange();
  }

  function list(id = "") {
    const fitting = known.filter((each) => kind === "weights" || each.task === task());
    const options = fitting.map((each) => el("option", { value: each.id }, `${each.name} (${when(each.created_at)})`));
    fill(select, el("option", { value: "" }, fitting.length ? "Or choose an earlier upload" : "Nothing is uploaded yet"), options);
    select.value = id;
    fill(found, chosen() && describe(chosen()));
  }

  async function send(pending) {
    const [errors, bar] = [box.querySelector(":scope > .error"), el("progress", { "aria-label": "Upload" })];
    errors.textContent = "";
    select.ariaInvalid = failure = null;
    list();
    fill(found, bar);
    try {
      const fields = { file: await pending, ...(kind === "dataset" && { task: task() }) };
      const showShare = (share) => (share < 1 ? (bar.value = share) : fill(found, "Checking it…"));
      known.unshift(await upload(path, fields, showShare));
      list(known[0].id);
    } catch (error) {
      errors.textContent = failure = error.message;
    }
    showChosen();
  }

  function picker(text, attributes, pick) {
    const onchange = () => {
      if (input.files.length) sending = send(pick([...input.files]));
      input.value = "";
    };
    const input = el("input", { type: "file", hidden: true, onchange, ...attributes });
    return [el("button", { type: "button", "aria-label": `${text} for the ${kind}`, onclick: () => input.click() }, text), input];
  }

  function ondrop({ dataTransfer }) {
    zone.classList.remove("over");
    const entries = [...dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    const asOne = async () => asTar((await Promise.all(entries.map(entriesOf))).flat());
    if (dataTransfer.files.length) sending = send(entries.length > 1 || entries[0]?.isDirectory ? asOne() : dataTransfer.files[0]);
  }

  const zone = el(
    "div",
    { class: "drop", ondrop, ondragover: () => zone.classList.add("over"), ondragleave: () => zone.classList.remove("over") },
    el("p", { class: "muted" }, hint),
    el(
      "div",
      { class: "row" },
      picker("Choose a file", {}, ([file]) => file),
      kind === "dataset" &&
        picker("Choose a folder", { webkitdirectory: true }, (files) => asTar(files.map((each) => [each.webkitRelativePath, each]))),
    ),
  );
  const box = field(kind, label, select, "", [zone, select, found]);
  list();

  /** A job must not start without weights that the user believes it has. Once told, they may go on without. */
  async function settled() {
    await sending;
    const message = !chosen() && failure;
    failure = null;
    if (message) throw Object.assign(new Error(message), { errors: [{ field: kind, message }] });
  }
  return { box, chosen, list, settled };
}
