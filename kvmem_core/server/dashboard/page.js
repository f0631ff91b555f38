// Keeping the page current, and asking for the key.

import { listen } from "./actions.js";
import { call, key } from "./api.js";
import { find } from "./dom.js";
import { show } from "./view.js";

const REFRESH_MS = 2000;
const TYPING_MS = 200;
// A suspended server accepts a connection and never answers, and one that is loading a model answers
// late. So the page says so early, but waits for long before it asks again.
const SILENT_MS = 5000;
const HEALTH_MS = 2000;
const GIVE_UP_MS = 60_000;

let pages = 1;
let timer;
let pending;
let answered;

function setStatus(text, trouble = false) {
  if (find("#status").textContent !== text) find("#status").textContent = text;
  find("#status").classList.toggle("trouble", trouble);
  find("main").classList.toggle("stale", trouble);
}

function setOutdated(cause = "The server does not answer.") {
  const since = answered ? ` Last updated at ${answered.toLocaleTimeString()}.` : "";
  setStatus(cause + since, true);
}

async function explainSilence(request) {
  const signal = AbortSignal.timeout(HEALTH_MS);
  const alive = await call("health", { signal }).then(() => true, () => false);
  if (pending === request) setOutdated(alive ? "The server is busy." : undefined);
}

function setLocked(locked) {
  find("main").hidden = locked;
  find("#login").hidden = !locked;
}

// `code` is the refusal's, which says whether the server has API keys or a token.
function askForKey(code) {
  const token = code === "invalid_token";
  const refusal = token ? "That token was refused. Each start of the server makes a new one." : "That key was refused.";
  clearTimeout(timer);
  find("#confirm").close();
  find("#login label").textContent = token ? "This server needs its token" : "This server needs an API key";
  find("#token-help").hidden = !token;
  find("#refusal").textContent = key.get() ? refusal : "";
  key.forget();
  find("#forget").hidden = true;
  setLocked(true);
  setStatus("Locked");
  find("#key").focus();
}

// Replaces any refresh that is planned or under way.
function refreshIn(milliseconds) {
  pending?.abort();
  clearTimeout(timer);
  timer = setTimeout(refresh, milliseconds);
}

async function refresh() {
  if (document.hidden && answered) return setStatus("Paused");
  const request = new AbortController();
  pending = request;
  const signal = AbortSignal.any([request.signal, AbortSignal.timeout(GIVE_UP_MS)]);
  const query = new URLSearchParams({ search: find("#search").value.trim(), pages });
  timer = setTimeout(explainSilence, SILENT_MS, request);
  try {
    const data = await call(`v1/dashboard?${query}`, { signal });
    show(data);
    find("#forget").hidden = !data.needs_key;
    answered = new Date();
    setLocked(false);
    setStatus("Live");
  } catch (error) {
    if (request.signal.aborted) return;
    if (error.status === 401) return askForKey(error.code);
    if (error.status) setStatus(error.message, true);
    else setOutdated();
  } finally {
    if (pending === request) pending = undefined;
  }
  refreshIn(REFRESH_MS);
}

find("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(find("#key").value.trim());
  find("#key").value = "";
  find("#login").hidden = true;
  refreshIn(0);
});

find("#forget").addEventListener("click", () => {
  key.forget();
  location.reload();
});

find("#search").addEventListener("input", () => {
  pages = 1;
  refreshIn(TYPING_MS);
});

find("#more").addEventListener("click", () => {
  pages += 1;
  refreshIn(0);
});

find("#copy").addEventListener("click", async () => {
  // A page on plain HTTP has no clipboard, except on loopback. There the selection serves.
  getSelection().selectAllChildren(find("#example"));
  await navigator.clipboard?.writeText(find("#example").textContent);
  find("#copy").textContent = navigator.clipboard ? "Copied" : "Selected: now copy it";
});

document.addEventListener("visibilitychange", () => find("#login").hidden && refreshIn(0));
listen(() => refreshIn(0));
refresh();
