// Agent ids and reasons come from callers, so they only ever become text nodes.

const REFRESH_MS = 2000;
const TIERS = { hot: "in memory", warm: "tensors on disk", cold: "on disk only" };

const find = (selector) => document.querySelector(selector);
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
  return today ? date.toLocaleTimeString() : date.toLocaleDateString();
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const cell = (className, ...children) => element("td", className, ...children);

function nameCell(id, ...notes) {
  const text = (value) => element("bdi", "", value); // a right-to-left name must not reorder the rest
  return cell("name", text(id), ...notes.filter(Boolean).map((n) => element("small", "", text(n))));
}

function bar(parts, whole) {
  const node = element("div", "bar", ...parts.map(() => element("i", "")));
  parts.forEach((part, index) => (node.children[index].style.width = percent(part, whole)));
  return node;
}

function figure(id, value, note, part, whole) {
  find(`#${id} strong`).textContent = value;
  find(`#${id} p`).textContent = note;
  find(`#${id} .bar`)?.replaceWith(bar([part], whole));
}

function showFigures({ stats, turns }) {
  for (const id of ["memory", "disk"]) {
    const [used, budget] = [stats[`${id}_bytes`], stats[`${id}_budget`]];
    figure(id, size(used), `of a ${size(budget)} budget`, used, budget);
  }
  const reused = sum(turns, (turn) => turn.usage.cached_tokens);
  const all = sum(turns, (turn) => turn.usage.prompt_tokens);
  const share = all ? `${Math.floor((100 * reused) / all)}%` : "–";
  figure("reuse", share, `${count(reused)} of ${count(all)} in recent turns`, reused, all);
  figure("requests", `${count(stats.running)} running`, `${count(stats.waiting)} waiting`);
}

function showAgents({ agents, tiers }, label) {
  const order = Object.keys(TIERS);
  const legend = (tier) => `${count(tiers[tier] ?? 0)} ${tier} (${TIERS[tier]})`;
  find("#tiers").replaceChildren(...order.map((t) => element("span", `dot ${t}`, legend(t))));
  const rows = [...agents]
    .sort((a, b) => order.indexOf(a.tier) - order.indexOf(b.tier))
    .map((agent) =>
      element("tr", "",
        cell(`dot ${agent.tier}`, agent.tier),
        nameCell(agent.id, label(agent), agent.pinned && "pinned"),
        cell("number", count(agent.tokens)),
        cell("number", size(agent.memory_bytes)),
        cell("number", size(agent.disk_bytes)),
        cell("number", moment(agent.last_used)),
        cell("why", agent.reason),
      ),
    );
  find("#agents").replaceChildren(...rows);
  const total = sum(Object.values(tiers), Number);
  const cut = total > rows.length ? `The ${rows.length} most recent of ${count(total)}.` : "";
  find("#agents-note").textContent = total ? cut : "No agents yet.";
}

function showTurns({ turns }, label) {
  const longest = Math.max(...turns.map((turn) => turn.usage.prompt_tokens));
  const rows = turns.map((turn) => {
    const { usage, cache } = turn;
    const parts = [usage.cached_tokens, usage.prompt_tokens - usage.cached_tokens];
    return element("tr", "",
      cell("", moment(turn.time)),
      nameCell(cache.agent, label(turn)),
      cell("", bar(parts, longest)),
      ...parts.map((part) => cell("number", count(part))),
      cell("number", duration(turn.timing.first_token)),
      cell("", cache.source === "none" ? "–" : cache.source),
      cell(`why ${cache.match}`, cache.reason),
    );
  });
  find("#turns").replaceChildren(...rows);
  find("#turns-note").textContent = rows.length ? "" : "No turns since the server started.";
}

function show(data) {
  const several = new Set([...data.agents, ...data.turns].map((item) => item.namespace)).size > 1;
  const label = (item) => several && item.namespace;
  find("#model").textContent = data.model + (data.namespace ? ` · ${data.namespace}` : "");
  showFigures(data);
  showAgents(data, label);
  showTurns(data, label);
}

function setStatus(text, trouble = false) {
  find("#status").textContent = text;
  find("#status").classList.toggle("trouble", trouble);
  find("main").classList.toggle("stale", trouble);
}

function setLocked(locked) {
  find("main").hidden = locked;
  find("#login").hidden = !locked;
  find("#forget").hidden = locked || !sessionStorage.getItem("key");
}

let shown = "";

// Returns whether to ask again.
async function refresh() {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch("v1/dashboard", { headers });
  const text = await response.text();
  if (response.status === 401) {
    sessionStorage.removeItem("key");
    find("#refusal").textContent = key ? "That key was refused." : "";
    setLocked(true);
    setStatus("Locked");
    find("#key").focus();
    return false;
  }
  if (!response.ok) {
    setStatus(JSON.parse(text).error.message, true);
    return true;
  }
  if (text !== shown) show(JSON.parse((shown = text))); // else a selection would be lost
  setLocked(false);
  setStatus("Live");
  return true;
}

async function poll() {
  try {
    const unseen = document.hidden && shown;
    if (!unseen && !(await refresh())) return;
  } catch {
    setStatus("The server does not answer. Trying again.", true);
  }
  setTimeout(poll, REFRESH_MS);
}

find("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", find("#key").value.trim());
  find("#key").value = "";
  find("#login").hidden = true;
  poll();
});

find("#forget").addEventListener("click", () => {
  sessionStorage.removeItem("key");
  location.reload();
});

poll();
