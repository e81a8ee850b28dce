// What is wrong, the totals, the nodes and the daemons.

import { h } from "./dom.js";
import { badge, bar, link, moment, note, number, size, sum, tally, tone } from "./parts.js";

const MOST_NAMED = 5;

export function problems({ cluster, topologies }) {
  const found = [];
  if (cluster?.trouble) found.push([cluster.trouble]);
  for (const daemon of cluster?.status?.components ?? []) {
    if (daemon.health !== "ok") found.push([`${daemon.kind}${daemon.host && ` on ${daemon.host}`}: ${daemon.health}`]);
  }
  if (cluster?.nodes?.length === 0) found.push(["no node has joined; start one with `cplane agent`"]);
  for (const [state, count] of Object.entries(cluster?.status?.nodes ?? {})) {
    if (tone(state) !== "bad") continue;
    const names = cluster.nodes.filter((node) => node.state === state).slice(0, MOST_NAMED).map((node) => node.name);
    const more = count > names.length ? ` and ${number(count - names.length)} more` : "";
    found.push([`${state}: ${names.join(", ")}${more}`]);
  }
  for (const { name, faults, fault_count: count } of topologies?.list ?? []) {
    const [first] = faults;
    if (!first || first.ignored) continue;
    const more = count > 1 ? `, and ${number(count - 1)} more` : "";
    found.push([link({ topology: name }, name), `: ${first.path} on ${first.node} is ${first.state}${more}`]);
  }
  return found.map((parts) => h("p", {}, parts));
}

const use = (used, whole) => bar([["busy", used, `${Math.round((100 * used) / (whole || 1))}% in use`]], whole);

export function totals({ status }) {
  const tile = (label, value, below) => h("div", { class: "tile" }, h("h2", {}, label), h("strong", {}, value), below);
  const resource = (label, used, whole, spell) =>
    tile(label, [spell(used), h("small", {}, ` of ${spell(whole)}`)], use(used, whole));
  const nodes = Object.entries(status.nodes).map(([state, count]) => [tone(state), count, `${count} ${state}`]);
  const all = sum(status.nodes);
  return [
    tile("Running", link({ tab: "running", after: 0 }, number(status.jobs.running ?? 0))),
    tile("Waiting", link({ tab: "pending", after: 0 }, number(status.jobs.pending ?? 0))),
    tile("Nodes up", [number(status.nodes.up ?? 0), h("small", {}, ` of ${number(all)}`)], bar(nodes, all)),
    resource("CPUs", status.cpus_used, status.cpus, number),
    resource("Memory", status.memory_used_mib, status.memory_mib, size),
    status.gpus > 0 && resource("GPUs", status.gpus_used, status.gpus, number),
  ];
}

function node(each) {
  const gauge = (text, used, whole) => h("div", {}, use(used, whole), h("small", {}, text));
  const remarks = [each.drain_reason && `drained ${each.drain_reason}`, each.reservation && `reserved as ${each.reservation}`];
  return h("li", { title: each.labels.join(", ") },
    h("div", { class: "line" }, h("b", {}, each.name), badge(each.state)),
    h("div", { class: "gauges" },
      gauge(`${each.cpus_used}/${each.cpus} CPUs`, each.cpus_used, each.cpus),
      gauge(`${size(each.memory_used_mib)}/${size(each.memory_mib)}`, each.memory_used_mib, each.memory_mib),
      each.gpus > 0 && gauge(`${each.gpus_used}/${each.gpus} GPUs`, each.gpus_used, each.gpus)),
    remarks.filter(Boolean).map((remark) => note(remark)));
}

export function nodes({ nodes, status }) {
  const isCut = sum(status.nodes) > nodes.length;
  return [h("ul", { class: "nodes" }, nodes.map(node)), isCut && note(`In all: ${tally(status.nodes)}. See cplane nodes.`)];
}

export function daemons({ status }) {
  const daemon = ({ kind, role, host, since, health }) =>
    h("div", { class: "line", title: host && `on ${host} since ${moment(since)}` },
      h("span", {}, h("b", {}, kind), ` ${role}`),
      h("span", { class: `badge ${health === "ok" ? "good" : "bad"}` }, health));
  return [
    status.components.map(daemon),
    note(`Policy ${status.policy}, epoch ${status.epoch}, ${number(status.invalid_events)} invalid events`),
  ];
}
