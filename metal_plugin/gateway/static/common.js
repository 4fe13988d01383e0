// What the page's parts share: requests to the server, and ways to show text.
// Text from a model or from the disk is only ever added as a text node, and never parsed as HTML.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const count = (number) => number.toLocaleString("en-US");
export const rate = (number) => number.toFixed(number > 0 && number < 100 ? 1 : 0);

export function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Writing the same text again would drop the user's selection, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Sends a GET, or a POST of `body`. A refusal throws an error with the server's message and status.
export async function request(path, { body, signal } = {}) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal,
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  const message = answer?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

// A browser reports any failure of the network as a TypeError, in words of its own.
export function describe(error) {
  return error instanceof TypeError ? "The connection to the server was lost." : error.message;
}
