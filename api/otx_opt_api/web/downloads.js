// The model to deploy, its exports, and the job's other files.

import { download, get, post } from "./api.js";
import { action, dotted, el, errorLine, fill, fixed, liveRows, megabytes, section } from "./dom.js";

const FORMATS = { onnx: "ONNX", openvino: "OpenVINO", torchscript: "TorchScript", torch_export: "torch.export" };

const snippet = (runtime) => `# pip install ${runtime} numpy pillow
# With the zip unpacked into the folder model/:
from model import predict

run = predict.load()
batch, boxed, image = predict.read("image.jpg")
print(predict.decode(run(batch), boxed, image))`;

export function downloadsBox(job) {
  const [errors, path, { report }, id] = [errorLine(), `/jobs/${job.id}`, job, job.id.slice(0, 8)];
  const button = (label, ending, name, attributes) => action(label, errors, () => download(path + ending, name), attributes);
  if (!report) return { box: section("Download", button("Download the export", "/model", `export-${id}.zip`, { class: "primary" }), errors) };

  const file = (name) => button(name, `/artifacts/${name}`, name);
  const everything = button("Everything, as a zip", "/bundle", `job-${id}.zip`);
  get(`${path}/artifacts`).then((all) => everything.append(` (${megabytes(all.reduce((sum, each) => sum + each.size_bytes, 0))})`), () => {});
  const others = [file("report.html"), file("report.json"), everything];
  if (report.verdict !== "accepted" || report.speedup === null) return { box: section("Files", el("div", { class: "row" }, others), errors) };

  const [isOnnx, exports] = [report.runtime === "onnxruntime", exportsOf(job, errors)];
  const own = isOnnx ? ["model.onnx"] : ["openvino.xml", "openvino.bin"];
  const box = section(
    "Download",
    el("p", {}, button(`Download the model (${megabytes(report.optimized.size_bytes)})`, "/model", `model-${id}.zip`, { class: "primary" })),
    el("p", { class: "muted" }, `It was judged in ${isOnnx ? "ONNX Runtime" : "OpenVINO"}. The zip holds ${own.join(", ")} and a predict.py.`),
    el("pre", { tabindex: 0, "aria-label": "Python that runs the model" }, snippet(report.runtime)),
    el("h3", {}, "Exports"),
    exports.parts,
    el("h3", {}, "Single files"),
    el("div", { class: "row" }, own.map(file), others),
    errors,
  );
  return { box, refresh: exports.refresh };
}

function exportsOf(job, errors) {
  const [list, path] = [el("ul", { class: "rows uploads", "aria-label": "Exports" }), `/jobs/${job.id}/exports`];
  const format = el("select", { "aria-label": "Format to export" }, Object.entries(FORMATS).map(([value, name]) => el("option", { value }, name)));
  // Only a model that came as a file has an interface of its own.
  if (job.request.model == null) format.append(...["onnx", "openvino"].map((kind) => el("option", { value: `${kind} original` }, `${FORMATS[kind]}, called as your file is`)));

  const show = liveRows(list, () => {
    const [name, offer, about] = [el("b"), el("span"), el("small")];
    let shown;
    function update(each) {
      if (shown === each.state) return;
      shown = each.state;
      const source = `/jobs/${each.job}/model${each.job === job.id ? `?export=${encodeURIComponent(each.name)}` : ""}`;
      const take = action("Download", errors, () => download(source, `${each.name}.zip`), { "aria-label": `Download ${each.name}` });
      const words = { queued: "Waiting for a worker", running: "Being made", not_met: "It does not keep the budget, and was left out." }[each.state];
      fill(name, each.name);
      fill(offer, each.state === "succeeded" && take);
      fill(about, each.error ?? words ?? dotted(each.size_bytes && megabytes(each.size_bytes), each.runtime ? `drop ${fixed(each.drop)} in ${each.runtime}` : each.state));
    }
    return { row: el("li", {}, name, offer, about), update };
  });
  const refresh = async () => show((await get(path)).map((each) => ({ ...each, id: each.job === job.id ? each.name : each.job })));

  function ask() {
    const [kind, own] = format.value.split(" ");
    return post(path, { format: kind, interface: own }).then(refresh);
  }
  return { parts: [list, el("p", { class: "row asking" }, format, action("Export", errors, ask))], refresh };
}
