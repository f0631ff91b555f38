// Pinning, evicting, forking and deleting an agent, each after a confirmation.

import { call } from "./api.js";
import { element, find, name, withData } from "./dom.js";

const ACTIONS = {
  pin: ["Pin", "The budgets will no longer evict it, from memory or from disk."],
  unpin: ["Unpin", "It can again be evicted when a budget is full."],
  evict: ["Evict", "This saves its cache and frees its memory. Its next turn reads it from disk."],
  fork: ["Fork", "The copy starts with the same conversations, and shares their pages."],
  delete: ["Delete", "This erases its conversations and its cache everywhere. It cannot be undone."],
};

export function buttons(agent) {
  return [agent.pinned ? "unpin" : "pin", "evict", "fork", "delete"].map((action) => {
    const button = withData(element("button", "", ACTIONS[action][0]), { action });
    button.disabled = action === "evict" && !agent.memory_bytes;
    return button;
  });
}

// `changed` is called after every attempt: one that failed may have reached some replicas.
export function listen(changed) {
  const dialog = find("#confirm");
  let asked;

  find("#agents").addEventListener("click", ({ target }) => {
    const { action } = target.dataset;
    if (!action) return;
    const [namespace, id] = JSON.parse(target.closest("tr").dataset.key);
    const [verb, effect] = ACTIONS[action];
    asked = { action, namespace, id };
    find("#question").replaceChildren(`${verb} “`, name(id), "” in “", name(namespace), "”?");
    find("#effect").textContent = effect;
    find("#problem").textContent = "";
    find("#copy-name").hidden = find("#new-id").disabled = action !== "fork";
    find("#new-id").value = `${id}-copy`;
    Object.assign(withData(find("#proceed"), { action }), { textContent: verb, disabled: false });
    dialog.showModal();
  });

  find("#cancel").addEventListener("click", () => dialog.close());

  dialog.addEventListener("submit", async (event) => {
    event.preventDefault();
    const sent = asked;
    const { action, ...body } = sent;
    if (action === "fork") body.new_id = find("#new-id").value;
    find("#proceed").disabled = true;
    const problem = await call(`v1/agents/${action}`, { method: "POST", body: JSON.stringify(body) })
      .then(() => "", (error) => (error.status ? error.message : "The server does not answer."));
    changed();
    if (asked !== sent) return; // the dialog has since been opened for something else
    find("#proceed").disabled = false;
    find("#problem").textContent = problem;
    if (!problem) dialog.close();
  });
}
