// The REST API. Addresses are relative, so that the page also works behind a proxy's prefix.

export class Refusal extends Error {
  constructor(status, problem) {
    super(problem?.detail ?? (status ? `The service answered ${status}.` : "The service does not answer."));
    this.status = status;
    this.errors = problem?.errors ?? [];
    if (status === 401) dispatchEvent(new Event("signedout"));
  }
}

export const session = {
  get key() {
    return sessionStorage.getItem("key");
  },
  set key(value) {
    sessionStorage.setItem("key", value);
  },
};

const authorization = () => `Bearer ${session.key}`;

export async function call(path, { method = "GET", json } = {}) {
  const headers = { Authorization: authorization(), ...(json && { "Content-Type": "application/json" }) };
  const response = await fetch(`v1${path}`, { method, headers, body: json && JSON.stringify(json) }).catch(() => null);
  if (!response?.ok) throw new Refusal(response?.status, await response?.json().catch(() => null));
  return response;
}

export const get = async (path) => (await call(path)).json();
export const post = async (path, json) => (await call(path, { method: "POST", json })).json();

/** The newest `count` of a list, and whether there are more. */
export async function newest(path, count = Infinity) {
  let [items, cursor] = [[], undefined];
  while (cursor !== null && items.length < count) {
    const page = await get(`${path}?limit=${Math.min(count - items.length, 500)}${cursor ? `&cursor=${cursor}` : ""}`);
    [items, cursor] = [items.concat(page.items), page.next_cursor];
  }
  return { items, hasMore: cursor !== null };
}

/** Starts a job, or one that follows from another, and shows it. */
export async function start(path, request) {
  location.hash = `#/jobs/${(await post(path, request)).id}`;
}

/** fetch cannot tell how far an upload has come. */
export function upload(path, fields, signal, onProgress = () => {}) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, value);
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `v1${path}`);
    request.setRequestHeader("Authorization", authorization());
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onloadend = () =>
      request.status >= 200 && request.status < 300
        ? resolve(request.response)
        : reject(new Refusal(request.status, request.response));
    request.send(form);
    if (signal.aborted) request.abort();
    signal.addEventListener("abort", () => request.abort());
  });
}

export async function download(path, name) {
  const content = new Blob([await (await call(path)).blob()], { type: "application/octet-stream" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(content), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
