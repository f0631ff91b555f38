// Keeping the keyboard's place in the list of agents, whose buttons are disabled, moved and removed.

import { find } from "./dom.js";

// Returns a function that gives the focus back to `button`, or else to the nearest one, if it is lost.
export function rememberPlace(button) {
  const row = button?.closest("#agents tr");
  if (!row) return () => {};
  const index = row.sectionRowIndex;
  return () => {
    const focused = document.activeElement;
    if (focused !== document.body && !focused.disabled && !focused.closest("dialog:not([open])")) return;
    const { rows } = find("#agents");
    const nearest = row.isConnected ? row : rows[Math.min(index, rows.length - 1)];
    const candidates = [button, nearest?.querySelector("button:enabled"), find("#search"), find("#copy")];
    const usable = (node) => node?.isConnected && !node.disabled && !node.closest("[hidden]");
    candidates.find(usable)?.focus({ preventScroll: true });
  };
}
