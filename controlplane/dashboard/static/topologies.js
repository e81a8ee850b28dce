// The topologies that are up, and one of them as a graph.

import { h, svg } from "./dom.js";
import { badge, link, note, number, sum, tally, tone } from "./parts.js";

const [WIDTH, COLUMN_GAP, ROW_GAP, MARGIN, DETOUR, LANE] = [176, 110, 18, 4, 16, 14];
const WIDEST_TO_SHRINK = 1200;
const [TOP, PADDING, CELL, CELLS_A_ROW, LETTERS] = [46, 10, 13, 12, 19];

const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

function place(boxes) {
  const heights = [];
  for (const box of boxes) {
    box.height = TOP + CELL * Math.ceil(box.cells.length / CELLS_A_ROW) + PADDING - 3;
    box.x = MARGIN + box.column * (WIDTH + COLUMN_GAP);
    box.y = heights[box.column] ?? 0;
    heights[box.column] = box.y + box.height + ROW_GAP;
  }
  const tallest = Math.max(...heights);
  for (const box of boxes) box.y += MARGIN + (tallest - heights[box.column]) / 2;
  return [2 * MARGIN + heights.length * (WIDTH + COLUMN_GAP) - COLUMN_GAP, 2 * MARGIN + tallest - ROW_GAP];
}

function drawBox({ name, state, counts, cells, x, y, height }) {
  const count = sum(counts);
  const title = count > 1 ? `${name} ×${number(count)}` : name;
  const cell = (device, at) =>
    svg("rect",
      {
        class: `device ${tone(device.state)}`,
        x: PADDING + CELL * (at % CELLS_A_ROW),
        y: TOP + CELL * Math.floor(at / CELLS_A_ROW),
        width: CELL - 3,
        height: CELL - 3,
        rx: 2,
      },
      svg("title", {}, `${device.path} on ${device.node}: ${device.state} ${device.reason}`.trim()));
  return svg("g", { class: `box ${tone(state)}`, transform: `translate(${x} ${y})` },
    svg("title", {}, `${name}: ${tally(counts) || "outside the topology"}`),
    svg("rect", { class: "frame", width: WIDTH, height, rx: 6 }),
    svg("text", { class: "title", x: PADDING, y: 20 }, shortened(title, LETTERS)),
    svg("text", { x: PADDING, y: 37 }, count > 1 && counts.ERROR ? `${number(counts.ERROR)} in ERROR` : (state ?? "outside")),
    cells.map(cell));
}

// An edge to the next column goes straight across. Any other keeps to the gaps and to its own lane below the boxes.
function drawEdge({ one_way: oneWay, label }, from, to, lane) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + from.height / 2, to.x, to.y + to.height / 2];
  const x = (x1 + x2) / 2;
  const [path, y] = lane
    ? [`M${x1} ${y1 + 10} h${DETOUR} V${lane} H${x2 - DETOUR} V${y2 + 10} H${x2}`, lane + 4]
    : [`M${x1} ${y1} C${x} ${y1} ${x} ${y2} ${x2} ${y2}`, (y1 + y2) / 2 - 6];
  return svg("g", { class: "edge" },
    svg("title", {}, label),
    svg("path", { d: path, "marker-end": "url(#arrow)", "marker-start": !oneWay && "url(#arrow)" }),
    svg("text", { x, y }, shortened(label.replace(/ \(.*?\)/g, ""), LETTERS - 3)));
}

function drawGraph({ boxes, edges, left_out: leftOut, is_wired: isWired }) {
  // With no wiring to follow, three columns use the room better than one.
  if (!edges.length) boxes.forEach((box, at) => (box.column = at % 3));
  const [width, bottom] = place(boxes);
  const named = new Map(boxes.map((box) => [box.name, box]));
  let height = bottom;
  const arrows = edges.map((edge) => {
    const [from, to] = [named.get(edge.source), named.get(edge.target)];
    return drawEdge(edge, from, to, to.column !== from.column + 1 && (height += LANE) - LANE / 2);
  });
  const size = { width: width + 2 * DETOUR, height, viewBox: `${-DETOUR} 0 ${width + 2 * DETOUR} ${height}` };
  const marker = { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 6, markerHeight: 6 };
  return [
    h("div", { class: "graph" },
      svg("svg", { ...size, class: width < WIDEST_TO_SHRINK && "fitted", role: "img", "aria-label": "The topology's devices and channels" },
        svg("marker", { ...marker, orient: "auto-start-reverse" }, svg("path", { d: "M0 0L8 4L0 8z" })),
        arrows,
        boxes.map(drawBox))),
    leftOut > 0 && note(`${number(leftOut)} more boxes are left out. See cplane topo state.`),
    !isWired && note("Only its owner and admins see its channels."),
  ];
}

function summary({ job, owner, counts, last_command: last }) {
  const ending = last && (last.ok == null ? ", under way" : last.ok ? "" : ", failed");
  const command = last && `; last command: ${last.command} by ${last.user}${ending}`;
  return note(link({ job }, `Job ${job}`), ` of ${owner}: ${tally(counts)}`, command);
}

function faults({ faults, fault_count: count }) {
  const fault = ({ path, node, state, reason, ignored }) =>
    h("li", {}, badge(state), " ", h("b", {}, path), ` on ${node}`, ignored && " (ignored)", reason && `: ${reason}`);
  const more = count > faults.length && note(`${number(count - faults.length)} more. See cplane topo state.`);
  return [h("ul", { class: "faults" }, faults.map(fault)), more];
}

export function topologies({ list, shown, graph, note: trouble }) {
  if (!list.length) return null;
  const tab = ({ name, state }) => link({ topology: name }, [name, " ", badge(state)], { "aria-current": name === shown });
  const current = list.find(({ name }) => name === shown);
  return [
    h("div", { class: "heading" }, h("h2", {}, "Topologies"), h("nav", {}, list.map(tab))),
    trouble && note(trouble),
    current && [drawGraph(graph), faults(current), summary(current)],
  ];
}
