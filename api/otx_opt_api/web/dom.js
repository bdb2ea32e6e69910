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
export const megabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;
export const modelOf = (job) => job.model ?? "uploaded model";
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

/** Calls `refresh` now and each second, until it returns false or the view is left. */
export async function keepFresh(signal, errors, refresh) {
  if ((await refresh()) === false) return;
  (async () => {
    for (let again = true; again !== false; ) {
      await new Promise((resolve) => setTimeout(resolve, 1000));
      if (signal.aborted) return;
      try {
        again = await refresh();
        errors.textContent = "";
      } catch (error) {
        errors.textContent = error.message;
      }
    }
  })();
}
