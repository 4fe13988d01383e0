// A plain streaming chat. The conversation lives in this tab alone.

import { byId, count, describe, element, fromTemplate, rate, request, setText } from "./common.js";

const [log, select, input] = ["messages", "chat-model", "prompt"].map(byId);
let conversation = [];
let controller = null; // This aborts the reply that is on its way, if there is one.

export function offerModels({ models, default_model }) {
  const chatModels = models.filter((model) => model.kind === "chat");
  const ids = chatModels.map((model) => model.id);
  log.dataset.empty = ids.length ? "Ask something. A model loads when it is needed." : "No chat model is listed.";
  select.hidden = input.disabled = byId("send").disabled = ids.length === 0;
  if (ids.join("\n") === Array.from(select.options, (option) => option.value).join("\n")) return;
  const ready = chatModels.find((model) => model.state === "ready")?.id;
  const chosen = [select.value, ready, default_model].find((id) => ids.includes(id));
  select.replaceChildren(...ids.map((id) => new Option(id, id, false, id === chosen)));
}

// Yields the JSON of each of a stream's events, and throws if it fails or stops short.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const event = JSON.parse(line.slice(5));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The reply was cut off.");
}

// Changes the conversation, and follows its end unless the user has scrolled away from that.
function following(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

// Streams a reply into its element, and returns the facts to show under it.
async function streamReply(reply, model, messages, signal) {
  const body = { model, messages, stream: true, stream_options: { include_usage: true } };
  const started = performance.now();
  let first, usage, finishReason;
  for await (const event of events(await request("/v1/chat/completions", { body, signal }))) {
    const choice = event.choices?.[0];
    const { content, reasoning } = choice?.delta ?? {};
    usage = event.usage ?? usage;
    finishReason = choice?.finish_reason ?? finishReason;
    if (!content && !reasoning) continue;
    first ??= performance.now();
    following(() => {
      setText(reply.querySelector(".facts"), "");
      if (reasoning) reply.querySelector("details").hidden = false;
      if (reasoning) reply.querySelector(".thinking").append(reasoning);
      const text = reply.querySelector(".text");
      const added = text.firstChild ? content : content?.trimStart();
      if (added) text.append(added);
    });
  }
  const tokens = usage?.completion_tokens;
  const cached = usage?.prompt_tokens_details?.cached_tokens;
  return [
    tokens > 1 && first && `${count(tokens)} tokens at ${rate((1000 * (tokens - 1)) / (performance.now() - first))}/s`,
    first && `first after ${((first - started) / 1000).toFixed(1)} s`,
    cached && `${count(cached)} of ${count(usage.prompt_tokens)} prompt tokens cached`,
    finishReason === "length" && "stopped at the limit on length",
  ];
}

function setBusy(isBusy) {
  controller = isBusy ? new AbortController() : null;
  log.setAttribute("aria-busy", isBusy); // A screen reader then waits for the whole reply.
  setText(byId("send"), isBusy ? "Stop" : "Send");
}

async function send() {
  const [model, history, asked] = [select.value, conversation, { role: "user", content: input.value }];
  const question = element("p", "question", asked.content);
  const reply = fromTemplate("reply-template");
  question.dir = "auto";
  setText(reply.querySelector("h3"), model);
  setText(reply.querySelector(".facts"), "Waiting for the model…");
  setText(byId("chat-error"), "");
  setBusy(true);
  log.append(question, reply);
  log.scrollTop = log.scrollHeight;
  input.value = "";

  let facts;
  try {
    facts = await streamReply(reply, model, [...history, asked], controller.signal);
  } catch (error) {
    const wasStopped = controller.signal.aborted;
    facts = [wasStopped ? "Stopped" : "Failed"];
    if (!wasStopped) setText(byId("chat-error"), describe(error));
  }
  const [content, thinking] = [".text", ".thinking"].map((part) => reply.querySelector(part).textContent);
  if (content || thinking) {
    history.push(asked, { role: "assistant", content });
    following(() => setText(reply.querySelector(".facts"), facts.filter(Boolean).join(" · ")));
  } else if (history === conversation) {
    // With no answer, the message goes back into the box, to be sent again.
    question.remove();
    reply.remove();
    input.value ||= asked.content;
  }
  setBusy(false);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (controller) controller.abort();
  else if (input.value.trim()) send();
});

input.addEventListener("keydown", (event) => {
  // Safari marks the Enter that ends an input method's composition only by this key code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  if (!controller) byId("composer").requestSubmit();
});

byId("new-chat").addEventListener("click", () => {
  controller?.abort();
  conversation = [];
  log.replaceChildren();
  setText(byId("chat-error"), "");
  input.focus();
});
