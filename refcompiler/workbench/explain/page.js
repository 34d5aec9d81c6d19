// Draws a report from the JSON that page.py writes. Text is only ever added as text nodes, never parsed as markup.
//
// A pane shows a list of rows. A row stands for a line of the user's code, or for some nodes of the current graph,
// and each node knows its lines. Picking any row lights up all that share a node or a line with it.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const NO_GRAPH = { listings: {}, boxes: [], kernels: [], refusals: [], calls: [], lines: [] };
let graph = report.graphs[0] ?? NO_GRAPH;
let picked = null; // a row

function make(tag, attributes = {}, ...children) {
  const isDrawing = ["svg", "path", "circle", "text", "title"].includes(tag);
  const element = isDrawing ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function scaled(amount, units) {
  const step = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log10(amount * 1.0005) / 3)));
  return `${Number((amount / 1000 ** step).toPrecision(3))} ${units[step]}`;
}
const duration = (seconds) => scaled(seconds * 1e6, ["us", "ms", "s"]);

// Colouring. One pattern serves Python, C and the IR. It waits until a row is in view, as a model has thousands.

const KEYWORDS =
  "call|class|const|def|del|elif|else|for|graph|if|import|kernel|lambda|once|over|parallel|program|fold|return|" +
  "scratch|static|void|while|with";
const TOKEN = new RegExp(
  String.raw`(?<comment>(?:^|(?<=\s))#.*|/\*.*?\*/)|(?<string>"[^"\n]*"|'[^'\n]*')|` +
    String.raw`(?<![\w.])(?:(?<keyword>${KEYWORDS})(?![\w.])|(?<number>\d[\w.]*))`,
  "g",
);

const inView = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    inView.unobserve(target);
    const text = target.textContent;
    const parts = document.createDocumentFragment();
    let end = 0;
    for (const match of text.matchAll(TOKEN)) {
      const kind = Object.keys(match.groups).find((name) => match.groups[name]);
      parts.append(text.slice(end, match.index), make("span", { class: kind }, match[0]));
      end = match.index + match[0].length;
    }
    target.replaceChildren(parts, text.slice(end));
  }
});

function code(tag, attributes, text) {
  const element = make(tag, attributes, text);
  inView.observe(element);
  return element;
}

// Views. Each gives the rows of one tab.

// The seconds under each line, over all graphs. A launch is shared equally among the nodes that it computes.
function secondsByLine() {
  const seconds = new Map();
  for (const { boxes, lines } of report.graphs) {
    for (const { measured, nodes } of boxes.filter((box) => box.measured)) {
      for (const line of nodes.flatMap((node) => lines[node])) {
        seconds.set(line, (seconds.get(line) ?? 0) + measured.seconds / nodes.length);
      }
    }
  }
  return seconds;
}

function sourceRows(container) {
  const broken = new Set(report.breaks.map((entry) => entry.line));
  const seconds = secondsByLine(), longest = Math.max(...seconds.values());
  container.classList.toggle("timed", seconds.size > 0);
  return report.files.flatMap((file) => [
    { element: make("div", { class: "file", title: file.path }, file.name) },
    ...file.lines.map(([number, text, line], k) => {
      const element = code("div", { class: "line", "data-number": number }, text);
      element.classList.toggle("gap", k > 0 && file.lines[k - 1][0] !== number - 1);
      element.classList.toggle("broken", broken.has(line));
      if (seconds.has(line)) {
        element.dataset.time = duration(seconds.get(line));
        element.style.setProperty("--part", seconds.get(line) / longest);
      }
      return { element, line: line ?? undefined, label: `${file.name}:${number}` };
    }),
  ]);
}

function listingRows(name) {
  return (graph.listings[name] ?? []).map(([text, nodes]) => {
    const row = { element: code("div", { class: "line" }, text), label: text.trim().split(/[:(=]/)[0].trim() };
    if (!nodes.length) return row;
    // Tracing keeps no link from an ATen node to the captured one but their line.
    return name === "captured" ? { ...row, line: graph.lines[nodes[0]].at(-1), nodes } : { ...row, nodes };
  });
}

function kernelRows(form) {
  return graph.kernels.map(({ name, note, nodes, [form]: text }) => ({
    element: make("div", { class: "block" }, make("b", {}, name), make("small", {}, note), code("pre", {}, text)),
    nodes,
    label: name,
  }));
}

function noteRows(notes) {
  return notes.map(({ title, reason, advice, count, nodes, line }) => {
    const times = make("small", {}, count > 1 ? `×${count}` : "");
    const element = make("div", { class: "note" }, make("b", {}, title), times, make("p", {}, reason));
    if (advice) element.append(make("p", { class: "advice" }, advice));
    return { element, nodes, line, label: title };
  });
}

function timeRows() {
  const longest = Math.max(...report.times.map(([, seconds]) => seconds));
  return report.times.map(([stage, seconds, text]) => {
    const bar = make("i");
    bar.style.width = `${(100 * seconds) / longest}%`;
    return { element: make("div", { class: "time" }, make("span", {}, stage), bar, make("span", {}, text)) };
  });
}

// The fused graph. Boxes stand in the order that they run, so no edge crosses a box however large the model is.

const TOP = 10, BOX = 58, PITCH = 74, LANE = 9, WIDEST_GUTTER = 110;

// Gives a lane to each box that feeds more than its neighbour. Short spans lie nearest, and so cross the fewest.
function assignLanes(boxes) {
  const last = new Map();
  boxes.forEach((box, to) => box.after.forEach((from) => to > from + 1 && last.set(from, to)));
  const lanes = [], laneOf = new Map();
  for (const [from, to] of [...last].sort((a, b) => a[1] - a[0] - (b[1] - b[0]))) {
    let lane = lanes.findIndex((spans) => spans.every(([start, end]) => end <= from || to <= start));
    if (lane < 0) lane = lanes.push([]) - 1;
    lanes[lane].push([from, to]);
    laneOf.set(from, lane);
  }
  return [laneOf, lanes.length];
}

function pictureRows(container) {
  const [laneOf, laneCount] = assignLanes(graph.boxes);
  const spacing = Math.min(LANE, WIDEST_GUTTER / laneCount);
  const left = 18 + spacing * laneCount;
  container.style.setProperty("--gutter", `${left}px`);
  const rows = graph.boxes.map(({ kind, name, note, detail, inputs, outputs, nodes }) => {
    const ends = [inputs.length && `in: ${inputs.join(", ")}`, outputs.length && `out: ${outputs.join(", ")}`];
    const lines = [detail, ends.filter(Boolean).join("  →  ")];
    const heading = make("div", {}, make("b", {}, name), make("small", {}, note));
    const attributes = { class: `box ${kind}`, title: [name, ...lines].join("\n") };
    const element = make("div", attributes, heading, ...lines.map((text) => make("div", {}, text)));
    return { element, nodes, label: name, edges: [] };
  });
  const drawing = make("svg", { "aria-hidden": true });
  graph.boxes.forEach((box, to) => {
    for (const from of box.after) {
      const start = TOP + from * PITCH + BOX, end = TOP + to * PITCH;
      const x = left - 15 - spacing * laneOf.get(from);
      const d = to === from + 1
        ? `M${left + 40} ${start} V${end - 1} m-4 -5 l4 5 l4 -5`
        : `M${left} ${start - 14} H${x + 7} q-7 0 -7 7 V${end + 7} q0 7 7 7 H${left - 1} m-5 -4 l5 4 l-5 4`;
      const edge = drawing.appendChild(make("path", { d }));
      rows[from].edges.push(edge);
      rows[to].edges.push(edge);
    }
  });
  return rows.length ? [{ element: drawing }, ...rows] : [];
}

// The roofline: arithmetic rate against arithmetic for each byte, both on logarithmic scales, above a ranked list.

const PLOT = { width: 360, height: 250, left: 46, right: 352, top: 22, bottom: 216 };

function logarithmicAxis(values, from, to) {
  const low = Math.floor(Math.log10(Math.min(...values))), high = Math.ceil(Math.log10(Math.max(...values)));
  const stride = Math.ceil((high - low) / 5);
  const ticks = Array.from({ length: Math.floor((high - low) / stride) + 1 }, (_, k) => 10 ** (low + k * stride));
  return { ticks, low: 10 ** low, at: (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from) };
}

function rooflineRows() {
  const groups = new Map(); // launches of one kernel are one row, and so are calls that do equal work
  for (const box of graph.boxes.filter((each) => each.measured)) {
    const key = [box.name, box.measured.flops, box.measured.bytes].join();
    groups.set(key, [...(groups.get(key) ?? []), box]);
  }
  const entries = [...groups.values()].map((boxes) => ({
    ...boxes[0],
    count: boxes.length,
    nodes: boxes.flatMap((box) => box.nodes),
    total: boxes.reduce((sum, box) => sum + box.measured.seconds, 0),
  })).sort((a, b) => b.total - a.total);
  if (!entries.length) return [];

  const { bandwidth, flops } = report.rates, { left, right, top, bottom } = PLOT, ridge = flops / bandwidth;
  const pointOf = ({ measured, total, count }) => [measured.flops / measured.bytes, (measured.flops * count) / total];
  // A kernel on a few numbers is all overhead, and would only stretch the axes.
  const isPlotted = ({ measured, total }) => measured.flops && (measured.bytes > 4096 || total > entries[0].total / 20);
  const points = entries.filter(isPlotted).map(pointOf);
  const x = logarithmicAxis([ridge / 10, ridge * 2, ...points.map(([each]) => each)], left, right);
  const y = logarithmicAxis([x.low * bandwidth, flops * 1.3, ...points.map(([, each]) => each)], bottom, top);
  const label = (x, y, anchor, text) => make("text", { x, y, "text-anchor": anchor }, text);
  const roof = `M${left} ${y.at(x.low * bandwidth)} L${x.at(ridge)} ${y.at(flops)} H${right}`;
  const plot = make("svg", { class: "roofline", viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img" },
    make("title", {}, "Arithmetic rate against arithmetic for each byte"),
    ...x.ticks.map((tick) => make("path", { class: "grid", d: `M${x.at(tick)} ${top} V${bottom}` })),
    ...y.ticks.map((tick) => make("path", { class: "grid", d: `M${left} ${y.at(tick)} H${right}` })),
    ...x.ticks.map((tick) => label(Math.min(x.at(tick), right - 6), bottom + 13, "middle", Number(tick.toPrecision(1)))),
    ...y.ticks.map((tick) => label(left - 5, y.at(tick) + 3, "end", Number((tick / 1e9).toPrecision(1)))),
    label((left + right) / 2, bottom + 28, "middle", "FLOPs for each byte"),
    label(2, top - 10, "start", "GFLOP/s"),
    label(right, top - 10, "end",
      `roof: ${scaled(bandwidth / 1e9, ["GB/s", "TB/s"])}, ${scaled(flops / 1e9, ["GFLOP/s", "TFLOP/s"])}`),
    make("path", { class: "roof", d: roof }),
  );
  const rows = entries.map((entry) => {
    const { kind, name, nodes, count, total, measured } = entry;
    const time = make("small", {}, duration(total));
    const detail = make("p", {}, count > 1 ? `${count} × ${measured.text}` : measured.text);
    const element = make("div", { class: `note ranked ${kind}` }, make("b", {}, name), time, detail);
    element.style.setProperty("--part", total / entries[0].total);
    if (!isPlotted(entry)) return { element, nodes, label: name };
    const [intensity, rate] = pointOf(entry), r = 3 + 6 * Math.sqrt(total / entries[0].total);
    const dot = make("circle", { class: kind, cx: x.at(intensity), cy: y.at(rate), r }, make("title", {}, name));
    plot.appendChild(dot).addEventListener("click", () => element.click());
    return { element, nodes, label: name, edges: [dot] };
  });
  return [{ element: plot }, ...rows];
}

// Picking

function litNodes(of) {
  if (!picked) return new Set();
  if (picked.line === undefined) return new Set(of === graph ? picked.nodes : []);
  return new Set(of.lines.flatMap((lines, node) => (lines.includes(picked.line) ? [node] : [])));
}

const touches = (row, nodes) => row.nodes?.some((node) => nodes.has(node)) ?? false;

function pick(row, origin) {
  picked = row;
  const reached = report.graphs.findIndex((each) => litNodes(each).size);
  if (reached >= 0 && !litNodes(graph).size) graphTabs.select(reached);
  light(origin);
}

function light(origin) {
  const nodes = litNodes(graph);
  const lines = new Set(picked?.line === undefined ? [...nodes].map((n) => graph.lines[n].at(-1)) : [picked.line]);
  lines.delete(undefined);
  document.body.classList.toggle("only", Boolean(picked) && byId("only").checked);
  for (const pane of panes) pane.light(nodes, lines, pane !== origin);
  report.graphs.forEach((each, k) => {
    const there = litNodes(each);
    graphTabs.badges[k].textContent = each.boxes.filter((box) => touches(box, there)).length || "";
  });
  const boxes = (kind) => graph.boxes.filter((box) => box.kind === kind && touches(box, nodes)).length;
  byId("status").textContent = picked
    ? `${picked.label}: ${counted(boxes("kernel"), "kernel run")}, ${counted(boxes("call"), "library call")}`
    : "Pick a line, a node or a kernel. Tab and the arrow keys move, and Esc clears.";
}

// The position that a key moves to among `count` items, if it is one that moves.
function moved(event, [back, forward], position, count) {
  const to = { [back]: position - 1, [forward]: position + 1, Home: 0, End: count - 1 }[event.key];
  if (to === undefined || !count || event.altKey || event.ctrlKey || event.metaKey) return undefined;
  event.preventDefault();
  return Math.max(0, Math.min(count - 1, to));
}

class Tabs {
  constructor(label, titles, onSelect) {
    this.onSelect = onSelect;
    this.badges = titles.map(() => make("span", { class: "badge" }));
    this.tabs = titles.map((title, k) => make("button", { role: "tab" }, title, this.badges[k]));
    this.tabs.forEach((tab, k) => tab.addEventListener("click", () => this.select(k)));
    this.element = make("div", { role: "tablist", "aria-label": label }, ...this.tabs);
    this.element.addEventListener("keydown", (event) => {
      const to = moved(event, ["ArrowLeft", "ArrowRight"], this.position, titles.length);
      if (to === undefined) return;
      this.select(to);
      this.tabs[to].focus();
    });
    this.mark(0);
  }

  mark(position) {
    this.position = position;
    this.tabs.forEach((tab, k) => {
      tab.setAttribute("aria-selected", k === position);
      tab.tabIndex = k === position ? 0 : -1;
    });
  }

  select(position) {
    this.mark(position);
    this.onSelect(position);
  }
}

class Pane {
  // A view has a `title`, and `rows` to make them. Its tab may show a `count`. `fitted` rows do not scroll sideways.
  constructor(id, label, views, first = 0) {
    Object.assign(this, { id, views });
    this.tabs = new Tabs(label, views.map((view) => view.title), () => {
      this.draw();
      light();
    });
    this.tabs.mark(first);
    this.list = make("div", { class: "list", role: "listbox", tabindex: 0, "aria-multiselectable": true });
    this.list.addEventListener("keydown", (event) => this.onKey(event));
    byId(id).append(views.length > 1 ? this.tabs.element : make("h2", {}, label), this.list);
    this.draw();
  }

  draw() {
    const view = this.views[this.tabs.position];
    const container = make("div", { class: view.fitted ? "rows fitted" : "rows" });
    const rows = view.rows(container);
    for (const row of rows) container.append(row.element);
    if (!rows.length) container.append(make("p", { class: "empty" }, "None."));
    this.rows = rows.filter((row) => row.nodes || row.line !== undefined);
    this.rows.forEach((row, k) => {
      row.element.id = `${this.id}-${k}`;
      row.element.setAttribute("role", "option");
      // A drag that selects text to copy is no pick.
      row.element.addEventListener("click", () => getSelection().isCollapsed && this.choose(row));
    });
    this.views.forEach((each, k) => (this.tabs.badges[k].textContent = each.count?.() || ""));
    for (const element of this.list.querySelectorAll(".line, pre")) inView.unobserve(element);
    this.list.replaceChildren(container);
    this.list.setAttribute("aria-label", view.title);
    this.list.scrollTo(0, 0);
    this.setCursor(undefined);
  }

  setCursor(row) {
    this.cursor?.element.classList.remove("cursor");
    this.cursor = row;
    row?.element.classList.add("cursor");
    if (row) this.list.setAttribute("aria-activedescendant", row.element.id);
    else this.list.removeAttribute("aria-activedescendant");
  }

  choose(row) {
    this.setCursor(row);
    pick(row, this);
  }

  onKey(event) {
    const position = this.rows.indexOf(this.cursor);
    const confirms = event.key === "Enter" && this.rows.length;
    const to = confirms ? Math.max(position, 0) : moved(event, ["ArrowUp", "ArrowDown"], position, this.rows.length);
    if (to === undefined) return;
    this.choose(this.rows[to]);
    this.reveal(this.rows[to]);
  }

  // scrollIntoView would scroll a notebook around the page too.
  reveal({ element }) {
    const covered = this.list.querySelector(".roofline")?.clientHeight ?? 0;
    const { scrollTop } = this.list, clientHeight = this.list.clientHeight - covered;
    const top = element.offsetTop - covered, bottom = top + Math.min(element.offsetHeight, clientHeight);
    if (top < scrollTop || bottom > scrollTop + clientHeight) {
      this.list.scrollTop = top - Math.min(clientHeight / 5, clientHeight - (bottom - top));
    }
  }

  light(nodes, lines, follows) {
    const lit = new Set(this.rows.filter((row) => lines.has(row.line) || touches(row, nodes)));
    const edges = new Set([...lit].flatMap((row) => row.edges ?? []));
    for (const row of this.rows) {
      row.element.classList.toggle("lit", lit.has(row));
      row.element.setAttribute("aria-selected", lit.has(row));
      row.edges?.forEach((edge) => edge.classList.toggle("lit", edges.has(edge)));
    }
    if (follows && lit.size) {
      this.setCursor(lit.has(this.cursor) ? this.cursor : lit.values().next().value);
      this.reveal(this.cursor);
    }
  }
}

// The page

document.title = `${report.name} · refcompiler`;
byId("name").textContent = report.name;
byId("figures").append(...report.figures.map(([value, what]) => make("li", {}, make("b", {}, value), ` ${what}`)));
Object.assign(byId("absent"), { textContent: report.absent, hidden: !report.absent });

const listing = (title, name) => ({ title, rows: () => listingRows(name) });
const notes = (title, find) => ({
  title,
  fitted: true,
  rows: () => noteRows(find()),
  count: () => find().reduce((total, note) => total + (note.count ?? 1), 0),
});
const panes = [
  new Pane("code", "Your code", [{ title: "Your code", rows: sourceRows }]),
  new Pane("stages", "Stages", [
    listing("Captured", "captured"),
    listing("ATen", "aten"),
    listing("Lowered", "lowered"),
    listing("Scheduled", "scheduled"),
    { title: "Time", rows: timeRows, fitted: true },
  ], 1),
  new Pane("picture", "Fused graph", [
    { title: "Fused graph", rows: pictureRows, fitted: true },
    ...(report.rates ? [{ title: "Roofline", rows: rooflineRows, fitted: true }] : []),
  ], report.rates ? 1 : 0),
  new Pane("kernels", "Generated code", [
    { title: "Loops", rows: () => kernelRows("loops") },
    { title: "Tiles", rows: () => kernelRows("tiles") },
    { title: "Kernel source", rows: () => kernelRows("source") },
    listing("Host code", "host"),
  ]),
  new Pane("notes", "Decisions", [
    { title: "Costliest", rows: () => noteRows(report.hotspots), fitted: true },
    notes("Not fused", () => graph.refusals),
    notes("Library calls", () => graph.calls),
    notes("Graph breaks", () => report.breaks),
  ], report.breaks.length ? 3 : 0),
];

let traces = 0; // a backward graph shares the number of its forward
const titles = report.graphs.map(({ role }) => [role, role === "backward" ? traces : ++traces]);
const graphTabs = new Tabs("Graphs", titles.map(([role, n]) => (traces > 1 ? `${role} ${n}` : role)), (position) => {
  // Nodes belong to one graph, and only a line means the same in the next.
  if (picked?.line === undefined && graph !== report.graphs[position]) picked = null;
  graph = report.graphs[position];
  for (const pane of panes.slice(1)) pane.draw();
  light();
});
byId("graphs").append(graphTabs.element);
byId("only").addEventListener("change", () => light());
document.addEventListener("keydown", (event) => event.key === "Escape" && pick(null));
light();
