// The list of uploads.

import { call, newest } from "./api.js";
import { action, dotted, el, errorLine, keepFresh, liveRows, megabytes, section, when } from "./dom.js";

const KINDS = {
  Datasets: ["/datasets", (each) => dotted(`${each.images.toLocaleString()} images`, each.classes.length && each.task)],
  Weights: ["/weights", (each) => dotted(each.format, each.task)],
};

export async function uploadsView(signal) {
  const trouble = errorLine();
  const lists = Object.entries(KINDS).map(([title, [path, describe]]) => {
    const [list, empty] = [el("ul", { class: "rows uploads" }), el("p", { class: "muted" }, "None yet.")];
    const show = liveRows(list, (each) => {
      const errors = errorLine();
      const remove = () => confirm(`Delete ${each.name}?`) && call(`${path}/${each.id}`, { method: "DELETE" }).then(refresh);
      const about = dotted(megabytes(each.size_bytes), describe(each), each.owner, when(each.created_at));
      return { row: el("li", {}, el("b", {}, each.name), action("Delete", errors, remove, { "aria-label": `Delete ${each.name}` }), el("small", {}, about), errors) };
    });
    async function refresh() {
      const { items } = await newest(path);
      show(items);
      empty.hidden = items.length > 0;
    }
    return { box: section(title, list, empty), refresh };
  });
  await keepFresh(signal, trouble, () => Promise.all(lists.map(({ refresh }) => refresh())).then(() => 2));
  return [el("h1", {}, "Uploads"), trouble, lists.map(({ box }) => box)];
}
