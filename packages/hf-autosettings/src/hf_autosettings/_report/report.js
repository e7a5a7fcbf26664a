"use strict";
// Everything from the data reaches the page through textContent or a canvas, never as markup.
const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("data").textContent);
const COLOURS = ["#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#b8bec9", "#6b7483"];
const COLUMNS = [
  ...["tp", "pp", "dp", "cp", "ep", "vpp", "zero"].map((key) => [key, (row) => row[key]]),
  ["mb", (row) => row.micro_batch],
  ["recompute", (row) => (row.recompute_layers ? `${row.recompute_layers}/chunk` : row.recompute)],
  ["step_s", (row) => row.step_time_s, (value, row) => value.toPrecision(4) + (row.measured ? " measured" : "")],
  ["mfu", (row) => row.mfu * 100, (value) => `${value.toFixed(1)}%`],
  ["free_gib", (row) => row.headroom_gib, (value) => value.toFixed(1)],
  ["frontier", (row) => (row.frontier ? "yes" : "no")],
];
const state = { chosen: plan.layouts[0], column: COLUMNS.findIndex(([name]) => name === "step_s"), direction: 1 };
const charts = {};

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function draw(id, type, data, options) {
  charts[id]?.destroy();
  charts[id] = new Chart(byId(id), { type, data, options: { animation: false, maintainAspectRatio: false, ...options } });
}

const axis = (text, more = {}) => ({ title: { display: true, text }, ...more });
const legend = { labels: { boxWidth: 10, boxHeight: 10 } };
const pointOf = (row) => ({ x: row.needed_gib, y: row.step_time_s, row });

function drawSpace() {
  const points = (pairs) => pairs.map(([x, y]) => ({ x, y }));
  const all = points(plan.points);
  const times = all.map((point) => point.y).sort((a, b) => a - b);
  const cloud = { pointRadius: 1.3, pointHitRadius: 0, pointHoverRadius: 1.3, borderWidth: 0 };
  const line = (colour) => ({ showLine: true, pointRadius: 0, pointHitRadius: 0, borderWidth: 2, borderColor: colour, backgroundColor: colour });
  const limit = [times[0], times.at(-1)].map((y) => ({ x: plan.memory_gib, y }));
  const log = { type: "logarithmic", ticks: { maxTicksLimit: 10, callback: (value) => Number(value.toPrecision(3)) } };
  draw("space", "scatter", {
    datasets: [
      { label: "chosen", data: [pointOf(state.chosen)], pointRadius: 7, backgroundColor: COLOURS[4] },
      { label: "frontier", data: points(plan.frontier), stepped: "before", ...line(COLOURS[3]) },
      { label: "listed", data: plan.layouts.map(pointOf), pointRadius: 2.5, backgroundColor: COLOURS[0] },
      { label: "device memory", data: limit, borderDash: [5, 4], ...line(COLOURS[7]) },
      { label: "fits", data: all.filter((point) => point.x <= plan.memory_gib), backgroundColor: COLOURS[1], ...cloud },
      { label: "too big", data: all.filter((point) => point.x > plan.memory_gib), backgroundColor: COLOURS[6], ...cloud },
    ],
  }, {
    scales: { x: axis("memory needed, GiB", log), y: axis("step time, s", log) },
    plugins: { legend, tooltip: { filter: (item) => item.raw.row, callbacks: { label: (item) => item.raw.row.label } } },
    onClick: (_, hits) => {
      const row = hits.map((hit) => hit.element.$context.raw.row).find(Boolean);
      if (row) choose(row);
    },
  });
}

function drawDetails(row) {
  const causes = Object.entries(row.time_s).filter(([, s]) => s > row.predicted_step_time_s / 2000).sort((a, b) => b[1] - a[1]);
  draw("time", "bar", {
    labels: causes.map(([name]) => plan.causes[name]),
    datasets: [{ data: causes.map(([, seconds]) => seconds), backgroundColor: COLOURS[0] }],
  }, { indexAxis: "y", scales: { x: axis("seconds of a step"), y: { ticks: { autoSkip: false } } }, plugins: { legend: { display: false } } });

  const stages = Array.from({ length: row.pp }, (_, stage) => String(stage));
  draw("memory", "bar", {
    labels: stages,
    datasets: Object.entries(row.memory).map(([label, data], at) => ({ label, data, backgroundColor: COLOURS[at] })),
  }, { scales: { x: axis("stage", { stacked: true }), y: axis("GiB", { stacked: true, suggestedMax: plan.memory_gib }) }, plugins: { legend } });

  const { slots, unit_s: unit, drawn, of } = row.timeline;
  byId("drawn").textContent = drawn ? `${drawn} of ${of} micro-batches` : "too many chunks to draw";
  draw("timeline", "bar", {
    labels: stages,
    datasets: ["forward", "backward"].map((label, backward) => ({
      label,
      data: slots.filter((slot) => slot[1] === backward).map(([stage, , start, end]) => ({ y: String(stage), x: [start * unit, end * unit] })),
      backgroundColor: COLOURS[backward ? 2 : 1],
      borderColor: "white",
      borderWidth: 0.5,
      borderSkipped: false,
      grouped: false,
    })),
  }, { indexAxis: "y", scales: { x: axis("seconds"), y: axis("stage") }, plugins: { legend } });
}

function passes(row, term) {
  const [, name, test, wanted] = term.match(/^(\w+)(<=|>=|=|<|>)(.+)$/) ?? [];
  if (!name) return row.label.includes(term);
  const value = COLUMNS.find(([title]) => title === name)?.[1](row) ?? row[name];
  const tests = { "=": String(value) === wanted, "<": value < +wanted, ">": value > +wanted, "<=": value <= +wanted, ">=": value >= +wanted };
  return tests[test];
}

function drawTable() {
  const terms = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const valueOf = COLUMNS[state.column][1];
  const rows = plan.layouts
    .filter((row) => (row.headroom_gib >= 0 || !byId("only-fitting").checked) && terms.every((term) => passes(row, term)))
    .sort((a, b) => state.direction * ((valueOf(a) > valueOf(b)) - (valueOf(a) < valueOf(b))));
  byId("count").textContent = `${rows.length} of ${plan.layouts.length}`;
  [...byId("head").children].forEach((cell, at) => {
    cell.setAttribute("aria-sort", at !== state.column ? "none" : state.direction > 0 ? "ascending" : "descending");
  });
  byId("rows").replaceChildren();
  for (const row of rows) {
    const line = add(byId("rows"), "tr");
    for (const [, read, format = String] of COLUMNS) add(line, "td", format(read(row), row));
    Object.assign(line, { row, tabIndex: 0, onclick: () => choose(row), onkeydown: (event) => event.key === "Enter" && choose(row) });
    line.classList.toggle("too-big", row.headroom_gib < 0);
    line.classList.toggle("chosen", row === state.chosen);
  }
}

function choose(row) {
  state.chosen = row;
  const [low, high] = row.step_time_range_s.map((seconds) => seconds.toPrecision(3));
  byId("chosen").textContent = `${row.label}: ${row.step_time_s.toPrecision(4)} s a step (${low} to ${high}, `
    + `${row.measured ? "measured" : "predicted"}), ${Math.round(row.tokens_per_s).toLocaleString("en")} tokens/s`;
  byId("command").textContent = row.command;
  byId("copy").textContent = "Copy";
  for (const line of byId("rows").children) line.classList.toggle("chosen", line.row === row);
  charts.space.data.datasets[0].data = [pointOf(row)];
  charts.space.update();
  drawDetails(row);
}

document.title = byId("title").textContent = `${plan.model.name} on ${plan.devices} \u00d7 ${plan.device}`;
byId("summary").textContent = `${plan.model.parameters.toLocaleString("en")} parameters, ${plan.global_batch} sequences of `
  + `${plan.seq_len} tokens, ${plan.framework}. ${plan.fitting.toLocaleString("en")} of ${plan.evaluated.toLocaleString("en")} layouts fit.`;
for (const note of [plan.shortfall, ...plan.notes].filter(Boolean)) add(byId("notes"), "li", note);
COLUMNS.forEach(([title], at) => {
  add(add(byId("head"), "th"), "button", title).onclick = () => {
    Object.assign(state, { column: at, direction: at === state.column ? -state.direction : 1 });
    drawTable();
  };
});
byId("only-fitting").checked = plan.fitting > 0;
byId("filter").oninput = byId("only-fitting").onchange = drawTable;
byId("copy").onclick = () => {
  // The clipboard API is absent on plain http, where a report is often served.
  getSelection().selectAllChildren(byId("command"));
  byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
};
drawSpace();
drawTable();
choose(state.chosen);
