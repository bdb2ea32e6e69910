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

/** fetch cannot tell how far an upload has come. */
export function upload(path, fields, onProgress = () => {}) {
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
  });
}

export async function download(path, name) {
  const content = new Blob([await (await call(path)).blob()], { type: "application/octet-stream" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(content), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
