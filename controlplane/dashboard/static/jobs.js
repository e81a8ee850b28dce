// The list of jobs, and the chosen job with its timeline.

import { h } from "./dom.js";
import { badge, bar, chosen, duration, eventList, link, moment, note, now, number, size, sum, tally, tone } from "./parts.js";

const TABS = { all: "All", running: "Running", pending: "Waiting", failed: "Failed" };
const HEADING = ["Job", "Name", "User", "State", "Tasks", "Time", "Where, or why"];

export function tabs() {
  const current = chosen().get("tab") ?? "all";
  return Object.entries(TABS).map(([tab, text]) => link({ tab, after: 0 }, text, { "aria-current": tab === current }));
}

function elements(counts) {
  const order = (state) => ["completed", "running", "pending"].indexOf(state);
  const states = Object.keys(counts).sort((one, other) => order(one) - order(other));
  const shade = (state) => (state === "pending" ? "empty" : tone(state));
  return [bar(states.map((state) => [shade(state), counts[state], state]), sum(counts)), tally(counts)];
}

const where = ({ nodes, width }) => nodes.join(", ") + (width > nodes.length ? ` and ${number(width - nodes.length)} more` : "");
const why = (job) => job.message || (job.reason !== job.state && job.reason);

function row(job) {
  const since = job.state === "pending" ? job.submitted : job.started;
  const progress = job.elements && job.state !== "pending" && elements(job.elements);
  const tasks = job.elements ? sum(job.elements) * job.ntasks : job.ntasks;
  return h("tr", { "aria-current": chosen().get("job") === job.label },
    h("td", {}, link({ job: job.label }, job.label)),
    h("td", { class: "name", title: job.name }, job.name),
    h("td", { class: "name" }, job.owner),
    h("td", {}, badge(job.state)),
    h("td", {}, number(tasks)),
    h("td", {}, since == null ? "" : duration((job.ended ?? now()) - since)),
    h("td", { class: "why" }, progress ? [progress, job.message && `; ${job.message}`] : why(job) || where(job)));
}

export function list({ jobs, next }) {
  const head = h("thead", {}, h("tr", {}, HEADING.map((text) => h("th", { scope: "col" }, text))));
  return [
    jobs.length ? h("table", {}, head, h("tbody", {}, jobs.map(row))) : note(next ? "None so far." : "None."),
    h("nav", { class: "pages" },
      chosen().has("after") && link({ after: 0 }, "First page"),
      next != null && link({ after: next }, "Next page")),
  ];
}

function timeline(job, phases) {
  const segments = phases.map(({ state, start, end }) => {
    const length = Math.max(0, (end ?? now()) - start);
    return [tone(state), length, `${state} ${duration(length)}`];
  });
  const whole = segments.reduce((total, [, length]) => total + length, 0);
  return h("div", { class: "timeline" },
    bar(segments, whole),
    h("div", { class: "line" },
      h("time", {}, moment(job.submitted)),
      h("span", {}, segments.map(([shade, , text]) => h("span", { class: `key ${shade}` }, text))),
      h("time", {}, job.ended == null ? "now" : moment(job.ended))));
}

export function detail(panel) {
  const { job, trouble } = panel;
  const close = link({ job: 0 }, "Close", { class: "right" });
  if (trouble) return h("div", { class: "heading" }, note(trouble), close);
  const facts = {
    Reason: why(job),
    "Expected start": panel.expected_start && moment(panel.expected_start),
    "Exit code": job.exit_code != null && `${job.exit_code}`,
    Elements: job.elements && elements(job.elements),
    Command: panel.command && h("code", {}, panel.command),
    User: job.owner,
    Attempt: job.attempt > 1 && job.attempt,
    Nodes: where(job),
    Used: panel.cpu_seconds != null && `${duration(panel.cpu_seconds)} of CPU${panel.peak_mib ? `, at most ${size(panel.peak_mib)}` : ""}`,
    "Last stderr": panel.stderr_tail && h("pre", {}, panel.stderr_tail),
  };
  return [
    h("div", { class: "heading" }, h("h2", {}, `Job ${job.label}`), h("b", {}, job.name), badge(job.state), close),
    timeline(job, panel.phases),
    h("div", { class: "halves" },
      h("dl", {}, Object.entries(facts).map(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : null))),
      eventList(panel.events, job.id)),
  ];
}
