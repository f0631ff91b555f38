// Pinning, evicting, forking and deleting an agent, each after a confirmation.

import { call } from "./api.js";
import { element, find, name, withData } from "./dom.js";
import { rememberPlace } from "./focus.js";

const ACTIONS = {
  pin: ["Pin", "The budgets will no longer evict it, from memory or from disk."],
  unpin: ["Unpin", "It can again be evicted when a budget is full."],
  evict: ["Evict", "This saves its cache and frees its memory. Its next turn reads it from disk."],
  fork: ["Fork", "The copy starts with the same conversations, and shares their pages."],
  delete: ["Delete", "This erases its conversations and its cache everywhere. It cannot be undone."],
};
const WAITING = "The server has the request, and it can no longer be cancelled.";
const UNANSWERED = "The server did not answer, so it may or may not have been done.";

const dialog = find("#confirm");
let asked; // what the open dialog is about

export function buttons(agent) {
  return [agent.pinned ? "unpin" : "pin", "evict", "fork", "delete"].map((action) => {
    const button = withData(element("button", "", ACTIONS[action][0]), { action });
    button.disabled = action === "evict" && !agent.memory_bytes;
    return button;
  });
}

const title = ({ action, id }) => [`${ACTIONS[action][0]} “`, name(id), "”"];

function ask(button) {
  const { action } = button.dataset;
  const [namespace, id] = JSON.parse(button.closest("tr").dataset.key);
  const [verb, effect] = ACTIONS[action];
  asked = { action, namespace, id, restoreFocus: rememberPlace(button) };
  find("#question").replaceChildren(...title(asked), " in “", name(namespace), "”?");
  find("#effect").textContent = effect;
  find("#problem").textContent = "";
  find("#copy-name").hidden = action !== "fork";
  find("#new-id").value = `${id}-copy`;
  withData(find("#proceed"), { action }).textContent = verb;
  setWaiting(false);
  dialog.showModal();
}

// The server cannot take a request back, so the dialog offers no Cancel once one is sent.
function setWaiting(waiting) {
  asked.waiting = waiting;
  find("#cancel").hidden = waiting;
  find("#leave").hidden = !waiting;
  find("#proceed").disabled = waiting;
  find("#new-id").disabled = waiting || asked.action !== "fork";
  find("#progress").textContent = waiting ? WAITING : "";
}

// Resolves to what went wrong, or to nothing.
async function send({ action, namespace, id }, fields) {
  const body = JSON.stringify({ namespace, id, ...fields });
  try {
    await call(`v1/agents/${action}`, { method: "POST", body });
    return "";
  } catch (error) {
    return error.status ? error.message : UNANSWERED;
  }
}

async function proceed(changed) {
  const request = asked;
  const fields = request.action === "fork" ? { new_id: find("#new-id").value.trim() } : {};
  if (fields.new_id === "") {
    find("#problem").textContent = "Give the copy a name.";
    return;
  }
  find("#problem").textContent = "";
  setWaiting(true);
  const problem = await send(request, fields);
  request.waiting = false;
  request.notice?.remove();
  changed();
  if (asked !== request || !dialog.open) {
    if (problem) notify("alert", ...title(request), ` failed: ${problem}`);
  } else if (problem) {
    setWaiting(false);
    find("#problem").textContent = problem;
    find(request.action === "fork" ? "#new-id" : "#cancel").focus();
  } else {
    dialog.close();
  }
}

// Reports on an action whose dialog has closed.
function notify(role, ...text) {
  const dismiss = element("button", "", "Dismiss");
  const message = element("p", "", ...text);
  const notice = element("div", "card", message, dismiss);
  message.setAttribute("role", role);
  dismiss.addEventListener("click", () => notice.remove());
  find("#notices").append(notice);
  return notice;
}

function closed() {
  if (dialog.open || !asked) return; // it has already been opened for something else
  if (asked.waiting) asked.notice = notify("status", ...title(asked), `: ${WAITING}`);
  asked.restoreFocus();
  asked = undefined;
  // Nothing of a deleted agent stays in the page.
  find("#question").replaceChildren();
  find("#new-id").value = "";
}

// `changed` is called after every attempt: one that failed may have reached some replicas.
export function listen(changed) {
  find("#agents").addEventListener("click", ({ target }) => {
    if (target.dataset.action) ask(target);
  });
  for (const id of ["#cancel", "#leave"]) find(id).addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", closed);
  dialog.addEventListener("submit", (event) => {
    event.preventDefault();
    proceed(changed);
  });
}
