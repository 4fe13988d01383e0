// Shows each model and its state, with a button that loads or releases it.

import { byId, count, describe, fromTemplate, request, setText, size } from "./common.js";

const STATES = { stopped: "On disk", waiting: "Waiting for memory", asleep: "Asleep until asked" };
const rows = new Map(); // A model keeps its row, so that an update does not move the focus.

export function showModels({ models, default_model }) {
  const ids = new Set(models.map((model) => model.id));
  for (const [id, row] of rows) {
    if (!ids.has(id) && rows.delete(id)) row.remove();
  }
  models.forEach((model, index) => {
    if (!rows.has(model.id)) {
      rows.set(model.id, makeRow(model.id));
      byId("models").insertBefore(rows.get(model.id), byId("models").children[index] ?? null);
    }
    updateRow(rows.get(model.id), model, model.id === default_model);
  });
  byId("no-models").hidden = models.length > 0;
}

function makeRow(id) {
  const row = fromTemplate("model-template");
  const button = row.querySelector("button");
  setText(row.querySelector("h3"), id);
  button.addEventListener("click", async () => {
    if (button.getAttribute("aria-disabled") === "true") return;
    setText(byId("action-error"), "");
    try {
      await request(button.dataset.route, { body: { model: id } });
    } catch (error) {
      // A model that fails to start has the cause in its own row.
      if (error.status !== 500) setText(byId("action-error"), describe(error));
    }
  });
  return row;
}

function updateRow(row, model, isDefault) {
  const facts = [
    model.kind,
    size(model.size),
    model.max_model_len && `${count(model.max_model_len)} tokens of context`,
    model.aliases.length && `also ${model.aliases.join(", ")}`,
    isDefault && "default",
  ];
  setText(row.querySelector(".facts"), facts.filter(Boolean).join(" · "));
  setText(row.querySelector(".error"), model.error ?? "");

  const isBusy = model.state === "ready" && model.requests.running > 0;
  const state = row.querySelector(".state");
  state.dataset.state = model.state;
  setText(state, isBusy ? "Working" : (STATES[model.state] ?? model.state));

  const button = row.querySelector("button");
  const [verb, route] = model.state === "ready" ? ["Release", "/v1/idle/release"] : ["Load", "/gateway/load"];
  setText(button, verb);
  button.dataset.route = route;
  button.setAttribute("aria-label", `${verb} ${model.id}`);
  // Only a request wakes a sleeping model. Unlike `disabled`, this leaves the focus on the button.
  button.setAttribute("aria-disabled", isBusy || !["stopped", "failed", "ready"].includes(model.state));
}
