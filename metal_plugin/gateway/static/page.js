// Asks the server for its status every second, and for the key if the server wants one.

import { offerModels } from "./chat.js";
import { byId, request, setText } from "./common.js";
import { showFigures } from "./figures.js";
import { showModels } from "./models.js";

const POLL_MILLISECONDS = 1000;
let mustScan = true;

function showConnection(state, text) {
  byId("connection").dataset.state = state;
  setText(byId("connection"), text);
  byId("board").classList.toggle("stale", state !== "ready");
}

function askForKey() {
  const wasGiven = sessionStorage.getItem("key") !== null;
  sessionStorage.removeItem("key");
  showConnection("stopped", "Locked");
  setText(byId("key-error"), wasGiven ? "The server refused that key." : "");
  byId("board").hidden = true;
  byId("unlock").hidden = false;
  byId("key").select();
}

async function refresh() {
  const signal = AbortSignal.timeout(10_000);
  if (mustScan) await request("/v1/models", { signal }); // This finds newly downloaded models.
  mustScan = false;
  const status = await (await request("/gateway/status", { signal })).json();
  showFigures(status);
  showModels(status);
  offerModels(status);
  showConnection("ready", "Connected");
  byId("board").hidden = false;
  byId("unlock").hidden = true;
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error.status === 401) return askForKey();
    showConnection("failed", "Not connected");
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
  byId("unlock").hidden = true;
  poll();
});
window.addEventListener("focus", () => (mustScan = true));
setText(byId("address"), `${location.origin}/v1`);
poll();
