// Drawing an answer of /v1/dashboard.

import { buttons } from "./actions.js";
import { key } from "./api.js";
import { element, find, name, update, withData } from "./dom.js";
import { rememberPlace } from "./focus.js";

const TIERS = {
  hot: "in memory",
  warm: "recently in memory, then evicted",
  cold: "on disk, and not in memory lately",
};
const CANCELLED = 499;
const CAUSES = {
  cancelled: "The caller left before the reply was complete.",
  context_length_exceeded: "The prompt is too long for the context or the memory.",
  invalid_api_key: "The API key was missing or wrong.",
  invalid_request: "A message or an option was wrong. The caller was told which.",
  memory_budget_exceeded: "The request can never fit the memory budget.",
  model_not_found: "This server has no model of that name.",
  queue_full: "The queue was full.",
  server_error: "The server's log has the cause.",
  timeout: "The request's timeout ran out.",
  unknown_url: "This server has no such route.",
};

const count = (number) => number.toLocaleString("en");
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const percent = (part, whole) => `${whole ? Math.min(100, (100 * part) / whole) : 0}%`;
const duration = (seconds) =>
  seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`;

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), units.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

function moment(seconds) {
  const date = new Date(seconds * 1000);
  const today = date.toDateString() === new Date().toDateString();
  const time = date.toLocaleTimeString().replaceAll(" ", "\u00a0"); // so that it stays on one line
  return today ? time : `${date.toLocaleDateString()} ${time}`;
}

const row = (id, className, ...cells) =>
  withData(element("tr", className, ...cells), { key: JSON.stringify(id) });
const cell = (className, ...children) => element("td", className, ...children);
// A narrow screen has no column heads, and shows the label instead.
const labelled = (label, text, className = "number") => withData(cell(className, text), { label });
const nameCell = (id, ...notes) =>
  cell("name", name(id), ...notes.filter(Boolean).map((note) => element("small", "", name(note))));

// The shortest end of a model's path that tells it from the other models.
function shortName(model, models) {
  const end = (path, length) => path.split("/").filter(Boolean).slice(-length).join("/");
  for (let length = 1; length < model.split("/").length; length += 1) {
    const short = end(model, length);
    if (models.every((other) => other === model || end(other, length) !== short)) return short;
  }
  return model;
}

function segments(parts, whole) {
  return parts.map((part) => {
    const segment = element("i", "");
    segment.style.width = percent(part, whole);
    return segment;
  });
}

function figure(id, value, note, part, whole) {
  update(find(`#${id} strong`), value);
  update(find(`#${id} p`), note);
  if (whole !== undefined) update(find(`#${id} .bar`), ...segments([part], whole));
}

function showFigures({ stats, turns }) {
  for (const id of ["memory", "disk"]) {
    const [used, budget] = [stats[`${id}_bytes`], stats[`${id}_budget`]];
    figure(id, size(used), `of a ${size(budget)} budget`, used, budget);
  }
  const shares = {
    reuse: ["cached_tokens", "prompt_tokens"],
    drafts: ["accepted_tokens", "drafted_tokens"],
  };
  for (const [id, fields] of Object.entries(shares)) {
    const [part, all] = fields.map((field) => sum(turns, (turn) => turn.usage[field]));
    const share = all ? `${Math.floor((100 * part) / all)}%` : "–";
    figure(id, share, `${count(part)} of ${count(all)} in recent turns`, part, all);
  }
  figure("requests", `${count(stats.running)} running`, `${count(stats.waiting)} waiting`);
}

function showStart({ model, needs_key: needsKey }) {
  const address = new URL("v1", location.href).href;
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const messages = [{ role: "user", content: "Hello" }];
  const body = { model, messages, max_tokens: 50, prompt_cache_key: "my-agent" };
  const lines = [
    `curl ${quoted(`${address}/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ["-H @-"] : []),
    `-d ${quoted(JSON.stringify(body))}`,
  ];
  // The key goes through a pipe, since other users can read a command line.
  const secret = element("span", "secret", quoted(key.get() ?? ""));
  const pipe = needsKey ? ["printf 'Authorization: Bearer %s' ", secret, " |\n"] : [];
  update(find("#address"), address);
  update(find("#example"), ...pipe, lines.join(" \\\n  "));
}

function showAgents({ agents, tiers, matching }, label) {
  const order = Object.keys(TIERS);
  const legend = (tier) => `${count(tiers[tier] ?? 0)} ${tier}: ${TIERS[tier]}`;
  update(find("#tiers"), ...order.map((tier) => element("span", `dot ${tier}`, legend(tier))));
  const rows = agents
    .toSorted((a, b) => order.indexOf(a.tier) - order.indexOf(b.tier))
    .map((agent) =>
      row([agent.namespace, agent.id], "",
        Object.assign(cell(`dot ${agent.tier}`, agent.tier), { title: TIERS[agent.tier] }),
        nameCell(agent.id, agent.label, ...label(agent), agent.pinned && "pinned"),
        labelled("Tokens", count(agent.tokens)),
        labelled("Memory", size(agent.memory_bytes)),
        labelled("Disk", size(agent.disk_bytes)),
        labelled("Last used", moment(agent.last_used), "number time"),
        cell("why", agent.reason, ...(agent.advice ? [element("p", "advice", agent.advice)] : [])),
        cell("actions", ...buttons(agent)),
      ),
    );
  update(find("#agents"), ...rows);
  const cut = matching > rows.length;
  const note = cut ? `The ${count(rows.length)} most recent of ${count(matching)}.` : "";
  update(find("#agents-note"), matching ? note : "No agent matches.");
  find("#more").hidden = !cut;
}

// By the share of the cached tokens that were lost. A first turn had none to lose.
function severity(lost, reused) {
  if (lost > reused) return "most-lost";
  return 10 * lost > lost + reused ? "some-lost" : "";
}

function turnRow(turn, label, longest) {
  const { usage, cache } = turn;
  const [reused, lost] = [usage.cached_tokens, cache.lost_tokens];
  const computed = usage.prompt_tokens - reused;
  const drafts = `${count(usage.accepted_tokens)} of ${count(usage.drafted_tokens)}`;
  return row([turn.time, cache.agent], severity(lost, reused),
    cell("time", moment(turn.time)),
    nameCell(cache.agent, ...label(turn)),
    cell("prompt", element("div", "bar", ...segments([reused, lost, computed - lost], longest))),
    labelled("Reused", count(reused)),
    labelled("Computed", count(computed)),
    labelled("Lost", count(lost), "lost"),
    labelled("First token", duration(turn.timing.first_token)),
    labelled("Drafts accepted", usage.drafted_tokens ? drafts : "–", "drafts"),
    labelled("From", cache.source === "none" ? "–" : cache.source, ""),
    cell(`why ${cache.match}`, cache.reason),
  );
}

function failureRow(failure, label) {
  const { time, agent, route, status, code } = failure;
  const cancelled = status === CANCELLED;
  const outcome = cancelled ? "Cancelled" : `${status < 500 ? "Refused" : "Failed"} with ${status}`;
  return row([time, route], cancelled ? "" : "failed",
    cell("time", moment(time)),
    nameCell(agent ?? "–", ...label(failure)),
    Object.assign(cell("outcome", `${outcome}: `, name(route)), { colSpan: 7 }),
    cell("why", CAUSES[code] ?? code.replaceAll("_", " ")),
  );
}

function showRequests({ turns, failures }, label) {
  const longest = Math.max(...turns.map((turn) => turn.usage.prompt_tokens));
  const rows = [...turns, ...failures]
    .sort((a, b) => b.time - a.time)
    .map((item) => (item.usage ? turnRow(item, label, longest) : failureRow(item, label)));
  update(find("#turns"), ...rows);
  update(find("#turns-note"), rows.length ? "" : "No turns since the server started.");
}

export function show(data) {
  const restoreFocus = rememberPlace(document.activeElement);
  const label = (item) => [
    item.namespace !== data.default_namespace && item.namespace,
    data.models.length > 1 && item.model && shortName(item.model, data.models),
  ];
  const models = data.models.map((m) => (data.loaded.includes(m) ? m : `${m} (not loaded)`));
  const empty = !sum(Object.values(data.tiers), Number);
  find("#start").hidden = !empty;
  find("#agent-list").hidden = empty;
  update(find("#model"), [...models, data.namespace].filter(Boolean).join(" · "));
  if (empty) showStart(data);
  else update(find("#example"));
  showFigures(data);
  showAgents(data, label);
  showRequests(data, label);
  restoreFocus();
}
