// Keeps one stream open for what the viewer has chosen, and draws the panels that come from it.

import { daemons, nodes, problems, totals } from "./cluster.js";
import { h, show } from "./dom.js";
import { detail, list, tabs } from "./jobs.js";
import { chosen, choosing, eventList, note, shared } from "./parts.js";
import { topologies } from "./topologies.js";

const FILTERS = ["name", "owner"];
const TYPING_MS = 250;
const SILENCE_MS = 15000;

const panels = {};
let stream, heard, isLive, typing;

// A panel that could not be read keeps what it last showed, and the page is dimmed.
function draw(id, panel, content) {
  if (panel && !panel.trouble) show(id, content(panel));
}

function render() {
  const isCut = isLive === false || Date.now() - heard > SILENCE_MS;
  const cut = stream.readyState === EventSource.CLOSED
    ? "This address is not served. Open the one that `cplane dashboard` printed last."
    : "There is no connection to `cplane dashboard`, so this is out of date.";
  const wrong = isCut ? [h("p", {}, cut)] : problems(panels);
  const isStale = isCut || Boolean(panels.cluster?.trouble);
  document.body.classList.toggle("stale", isStale);
  document.title = `${wrong.length ? `(${wrong.length}) ` : ""}controlplane`;
  show("link", h("span", { class: `badge ${isStale ? "bad" : "good"}` }, isStale ? "out of date" : "live"));
  show("problems", wrong);
  show("tabs", tabs());
  draw("totals", panels.cluster, totals);
  draw("nodes", panels.cluster, nodes);
  draw("daemons", panels.cluster, daemons);
  draw("topologies", panels.topologies, topologies);
  draw("events", panels.events, ({ events }) => eventList(events));
  if (panels.jobs?.trouble && !isStale) show("jobs", note(panels.jobs.trouble));
  draw("jobs", panels.jobs, list);
  show("job", chosen().has("job") && panels.job && detail(panels.job));
}

function take(message) {
  const [name, panel] = JSON.parse(message.data);
  [heard, isLive] = [Date.now(), true];
  if (name === "tones") shared.tones = panel;
  else if (name === "clock") shared.clockOffset = panel.now - Date.now() / 1000;
  else panels[name] = panel;
  render();
}

// A hidden tab asks the cluster nothing.
function connect() {
  stream?.close();
  if (document.hidden) return;
  for (const name of FILTERS) {
    const input = document.getElementById(name);
    if (input !== document.activeElement) input.value = chosen().get(name) ?? "";
  }
  heard = Date.now();
  stream = new EventSource(`stream?${chosen()}`);
  stream.onmessage = take;
  stream.onerror = () => {
    isLive = false;
    render();
  };
}

for (const name of FILTERS) {
  document.getElementById(name).addEventListener("input", () => {
    const typed = Object.fromEntries(FILTERS.map((each) => [each, document.getElementById(each).value]));
    clearTimeout(typing);
    typing = setTimeout(() => location.replace(choosing({ ...typed, after: 0 })), TYPING_MS);
  });
}
addEventListener("hashchange", ({ oldURL }) => {
  if (new URLSearchParams(new URL(oldURL).hash.slice(1)).get("job") !== chosen().get("job")) {
    delete panels.job;
    if (chosen().has("job")) scrollTo(0, 0);
  }
  connect();
});
document.addEventListener("visibilitychange", connect);
setInterval(() => document.hidden || render(), 1000);
connect();
