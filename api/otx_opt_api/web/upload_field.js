// A place to drop a dataset or weights, or to choose an earlier upload.

import { get, upload } from "./api.js";
import { el, fill, megabytes, when } from "./dom.js";
import { clearErrors, field, inPageWords, showError } from "./fields.js";
import { asTar, entriesOf } from "./folders.js";

const MOST_CLASSES = 30;

function describeDataset({ images, classes, splits, notes }) {
  const counts = Object.entries(splits).map(([name, count]) => `${count.toLocaleString()} ${name}`);
  return [
    el("p", {}, `${images.toLocaleString()} images (${counts.join(", ")}) ${classes.length ? `in ${classes.length} classes` : "without labels"}`),
    classes.slice(0, MOST_CLASSES).map((name, index) => el("span", { class: "chip" }, name || `class ${index}`)),
    classes.length > MOST_CLASSES && ` and ${classes.length - MOST_CLASSES} more`,
    notes.map((note) => el("p", { class: "muted" }, inPageWords(note))),
  ];
}

const describeWeights = ({ format, parameters }) => el("p", {}, `${format}, ${parameters.toLocaleString()} parameters`);

const FOLDER = "Drop a folder, or a zip or tar file";
const KINDS = {
  dataset: { path: "/datasets", label: "Dataset", hint: FOLDER, describe: describeDataset },
  unlabelled: { path: "/datasets", label: "Unlabelled images", hint: FOLDER, describe: describeDataset },
  weights: { path: "/weights", label: "Weights", hint: "Drop safetensors, a checkpoint, ONNX, or an IR's files", describe: describeWeights },
};

/**
 * The chosen id is `draft[kind]`. `onChoice` gets the upload, as it was first read, each time that the user chooses.
 * `take` applies a suggestion.
 */
export function uploadField(kind, draft, onChoice, take) {
  const { path, label, hint, describe } = KINDS[kind];
  const task = () => (kind === "unlabelled" ? "generic" : draft.task);
  const found = el("div", { class: "found", "aria-live": "polite" });
  const select = el("select", { onchange: () => choose(select.value) });
  const chosen = () => known.find((each) => each.id === draft[kind]);
  let known = [];
  let work = { done: Promise.resolve(), stop: new AbortController() };
  let refusal;

  /** Only the latest work may change what is shown. */
  function begin(run) {
    work.stop.abort();
    const stop = new AbortController();
    refusal = undefined;
    clearErrors(box);
    const done = run(stop.signal).catch((error) => {
      if (stop.signal.aborted) return;
      refusal = error.errors?.[0] ?? { message: error.message };
      showRefusal();
    });
    work = { done, stop };
  }

  function showRefusal() {
    clearErrors(box);
    showError(box, refusal, take);
    fill(found, !draft[kind] && el("button", { type: "button", onclick: () => choose("") }, "Go on without"));
  }

  function list() {
    const options = known.map((each) => el("option", { value: each.id }, `${each.name}, ${megabytes(each.size_bytes)} (${when(each.created_at)})`));
    // An earlier job may name a folder of the server's, or an upload that is gone.
    const other = draft[kind] && !chosen() && el("option", { value: draft[kind] }, draft[kind].includes("/") ? draft[kind] : "A deleted upload");
    fill(select, el("option", { value: "" }, known.length ? "None, or choose an earlier upload" : "Nothing is uploaded yet"), other, options);
    select.value = draft[kind] ?? "";
  }

  async function describeChosen(signal) {
    let read = chosen();
    if (read && kind === "dataset" && read.task !== task()) {
      fill(found, `Reading it for ${task()}…`);
      read = await get(`${path}/${read.id}?task=${encodeURIComponent(task())}`);
    }
    if (!signal.aborted) fill(found, read && describe(read));
  }

  function settle(id) {
    draft[kind] = id;
    list();
    onChoice(chosen());
  }

  function choose(id) {
    work.stop.abort();
    settle(id);
    begin(describeChosen);
  }

  function send(pending) {
    settle("");
    begin(async (signal) => {
      const [bar, words] = [el("progress", { "aria-label": "Upload" }), el("span", {}, "Uploading…")];
      const cancel = el("button", { type: "button", "aria-label": `Cancel the upload of the ${kind}`, onclick: () => choose("") }, "Cancel");
      fill(found, bar, el("p", { class: "row" }, words, cancel));
      const file = await pending;
      const showShare = (share) => ([bar.value, words.textContent] = [share, `${share < 1 ? "Uploading" : "Checking"} ${file.name}…`]);
      const stored = await upload(path, { file, ...(kind !== "weights" && { task: task(), or_its_own: true }) }, signal, showShare);
      known = [stored, ...known.filter((each) => each.id !== stored.id)];
      fill(found, describe(stored));
      settle(stored.id);
    });
  }

  function picker(text, attributes, pick) {
    function onchange() {
      if (input.files.length) send(pick([...input.files]));
      input.value = "";
    }
    const input = el("input", { type: "file", hidden: true, onchange, ...attributes });
    return [el("button", { type: "button", "aria-label": `${text} for the ${kind}`, onclick: () => input.click() }, text), input];
  }

  const together = (files) => (files.length > 1 ? asTar(files.map((each) => [each.name, each])) : files[0]);

  function ondrop({ dataTransfer }) {
    zone.classList.remove("over");
    const entries = [...dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    const withFolders = async () => asTar((await Promise.all(entries.map(entriesOf))).flat());
    if (dataTransfer.files.length) send(entries.some((each) => each.isDirectory) ? withFolders() : together([...dataTransfer.files]));
  }

  const zone = el(
    "div",
    { class: "drop", ondrop, ondragover: () => zone.classList.add("over"), ondragleave: () => zone.classList.remove("over") },
    el("p", { class: "muted" }, hint),
    el(
      "div",
      { class: "row" },
      picker("Choose a file", { multiple: kind === "weights" }, together),
      picker("Choose a folder", { webkitdirectory: true }, (files) => asTar(files.map((each) => [each.webkitRelativePath, each]))),
    ),
  );
  const box = field(kind, label, select, "", [zone, select, found]);

  return {
    box,
    chosen,
    /** Takes all uploads of its kind. */
    update(uploads) {
      const wasThere = Boolean(chosen());
      known = uploads;
      list();
      if (wasThere !== Boolean(chosen())) begin(describeChosen);
    },
    readAgain: () => chosen() && begin(describeChosen),
    /** Waits for its work. A job must not start without what the user believes it has. */
    async isReady() {
      for (let awaited; awaited !== work; ) await (awaited = work).done;
      if (refusal) showRefusal();
      return !refusal;
    },
  };
}
