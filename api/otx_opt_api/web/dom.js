// Building elements. Text only ever becomes text nodes, so nothing that a user names can turn into markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const el = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const section = (title, ...children) => el("section", {}, el("h2", {}, title), children);
export const badge = (state) => el("span", { class: `badge ${state}` }, state.replace("_", " "));
export const fixed = (value) => (Math.abs(value) < 0.005 ? 0 : value).toFixed(2);
export const megabytes = (bytes) => (bytes < 1e5 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
export const titleOf = (job) => (job.kind === "export" ? "Export of " : "") + (job.name ?? job.model_name);
export const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function figures(label, header, rows) {
  const head = el("tr", {}, header.map((cell) => el("th", { scope: "col" }, cell)));
  const body = rows.map((row) => el("tr", {}, row.map((cell) => el("td", {}, cell))));
  const table = el("table", { class: "figures" }, head, body);
  return el("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label }, table);
}

/** A button that is off while its work runs, and says in `errors` if that fails. */
export function action(label, errors, work, attributes = {}) {
  async function onclick() {
    button.disabled = true;
    errors.textContent = "";
    try {
      await work();
    } catch (error) {
      errors.textContent = error.message;
    }
    button.disabled = false;
  }
  const button = el("button", { type: "button", onclick, ...attributes }, label);
  return button;
}

export const errorLine = () => el("p", { class: "error", role: "alert" });

/** Calls `refresh` now, and again each second or after the seconds that it returns, until the view is left. */
export async function keepFresh(signal, errors, refresh) {
  let pause = await refresh();
  (async () => {
    while (true) {
      await new Promise((resolve) => setTimeout(resolve, 1000 * (pause ?? 1)));
      if (signal.aborted) return;
      try {
        pause = await refresh();
        errors.textContent = "";
      } catch (error) {
        errors.textContent = error.message;
      }
    }
  })();
}

/** Gives a function that redraws only when its argument has changed, so that focus and selections last. */
export function whenChanged(draw) {
  let shown;
  return (value) => {
    const latest = JSON.stringify(value);
    if (latest !== shown) draw(value);
    shown = latest;
  };
}

/** Keeps a list's rows in place while items come and go. `rowFor` gives a row and a function that updates it. */
export function liveRows(list, rowFor) {
  const rows = new Map();
  return (items) => {
    const ids = new Set(items.map((each) => each.id));
    for (const [id, { row }] of rows) if (!ids.has(id) && rows.delete(id)) row.remove();
    items.forEach((item, place) => {
      if (!rows.has(item.id)) list.insertBefore(rows.set(item.id, rowFor(item)).get(item.id).row, list.children[place] ?? null);
      rows.get(item.id).update?.(item);
    });
  };
}
