// Small pieces that several panels use.

import { h, svg } from "./dom.js";

export const shared = { tones: {}, clockOffset: 0 };

export const now = () => Date.now() / 1000 + shared.clockOffset;
export const tone = (state) => (Object.hasOwn(shared.tones, state) ? shared.tones[state] : "over");
export const badge = (state) => h("span", { class: `badge ${tone(state)}` }, state);
export const note = (...text) => h("p", { class: "note" }, text);
export const number = (value) => value.toLocaleString("en");
export const sum = (counts) => Object.values(counts).reduce((total, count) => total + count, 0);
export const tally = (counts) => Object.entries(counts).map(([name, count]) => `${number(count)} ${name}`).join(", ");
export const size = (mib) => (mib < 1024 ? `${mib} MiB` : `${number(+(mib / 1024).toFixed(1))} GiB`);

export function duration(seconds) {
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  if (minutes) return `${minutes}m ${Math.floor(seconds % 60)}s`;
  return seconds < 10 ? `${Math.max(seconds, 0).toFixed(1)}s` : `${Math.floor(seconds)}s`;
}

export function moment(seconds) {
  const date = new Date(seconds * 1000);
  const time = date.toLocaleTimeString("en-GB");
  const isToday = date.toDateString() === new Date(now() * 1000).toDateString();
  return isToday ? time : `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${time}`;
}

// What the viewer has chosen is in the address, so that links and the back button work.
export const chosen = () => new URLSearchParams(location.hash.slice(1));

export function choosing(changes) {
  const choice = chosen();
  for (const [name, value] of Object.entries(changes)) value ? choice.set(name, value) : choice.delete(name);
  return `#${choice}`;
}

export const link = (changes, text, attributes = {}) => h("a", { href: choosing(changes), ...attributes }, text);

// Each segment is [tone, length, title].
export function bar(segments, whole) {
  let before = 0;
  const percent = (length) => `${whole ? Math.min(100, (100 * length) / whole) : 0}%`;
  const rectangles = segments.map(([shade, length, title]) => {
    const x = percent(before);
    before += length;
    return svg("rect", { class: shade, x, width: percent(length), height: "100%" }, svg("title", {}, title));
  });
  return svg("svg", { class: "bar" }, rectangles);
}

const WORDS = { user: "by ", host: "on ", node: "", topology: "", command: "", reservation: "", role: "", state: "", reason: "" };

// `job` is the one that the events are of, if they are all of one.
export function eventList(events, job) {
  const detail = ([name, value]) => {
    if (name === "index") return link({ job: `${job}_${value}` }, `element ${value}`);
    return `${WORDS[name] ?? `${name.replace("_", " ")} `}${value}`;
  };
  const details = ({ job: _, owner, reason, user, ...rest }) =>
    Object.entries({ ...rest, ...(reason && reason !== rest.state && !(reason in rest) && { reason }), ...(user && { user }) });
  const isBad = (event) => /\.(lost|unreachable|failed|element_failed|abort)$/.test(event.type);
  const item = (event) =>
    h("li", {},
      h("time", {}, moment(event.time)),
      h("span", {}, h("b", { class: isBad(event) && "bad" }, event.type), details(event.details).map((each) => [" ", detail(each)])));
  return h("ol", { class: "events" }, events.map(item));
}
