// The table, and the address, which holds all that the reader has chosen.
const PAGE_ROWS = 15;
// `own` is the reader's choice. Without one, or while the filters hide it, `chosen` is their pick.
const state = { own: null, chosen: null, other: null, sort: "#", direction: 1, length: PAGE_ROWS, shown: [] };

// A heading, a class, a cell's text, and the number that it sorts by.
function tableColumns() {
  const dimensions = plan.dimensions.filter((each) => each.heading && (each.values.length > 1 || each.values[0].named));
  const days = (row) => row.days ?? Number.MAX_VALUE;
  return [
    ["#", "number", () => "", (row) => row.at],
    ["step s", plan.trials ? "marked" : "figure", (row) => digits(row.step_s, 4), (row) => row.step_s],
    ["free GiB", "marked", (row) => row.free_gib.toFixed(1), (row) => row.free_gib],
    report.tokens && ["days", report.deadline_days || report.max_cost ? "marked" : "figure", (row) => daysText(row.days), days],
    hasPrice() && ["cost", "wide marked", (row) => costText(row.days), days],
    ["TFLOP/s", "wide figure", (row) => digits(row.tflops_per_device / row.step_s), (row) => row.tflops_per_device / row.step_s],
    ...dimensions.map((each) => [each.heading, `wide ${each.name === "recompute" ? "marked" : "count"}`, (row) => row.value(each).text, (row) => each.column[row.at]]),
    ["options", "wide words", (row) => row.options],
    ["layout", "narrow words", (row) => row.brief],
  ].filter(Boolean);
}

// Variants are folded after the filters, so a kind shows its fastest that passes them.
function folded(passed, pick) {
  if (byId("variants").checked || !plan.fitting) return passed;
  const [seen, sound] = [new Set(), new Set()];
  return passed.filter((row) => {
    // One that may not run hides none that does.
    const isSound = !row.mark, isFirst = !(isSound ? sound : seen).has(row.kind);
    seen.add(row.kind);
    if (isSound) sound.add(row.kind);
    return isFirst || row.measured || row.failed || [pick, state.chosen, state.other].includes(row);
  });
}

function otherOf(row) {
  if (state.other && state.other !== row) return state.other;
  return row === rows[0] ? rows.find((each) => each.isYours) ?? rows.find((each) => each !== row && !each.failed) : rows[0];
}

function drawTable() {
  const columns = tableColumns(), [, , , key] = columns.find(([heading]) => heading === state.sort);
  // Predictions are never ranked above measurements.
  const group = (row) => (state.sort === "step s" && !row.measured ? 1 : 0);
  const sorted = [...state.shown].sort((a, b) => group(a) - group(b) || state.direction * (key(a) - key(b)));
  const kept = [state.chosen, state.other];
  const visible = sorted.filter((row, at) => at < state.length || row.isYours || kept.includes(row));
  columns.forEach(([heading], at) => {
    byId("head").children[at].ariaSort = heading !== state.sort ? null : state.direction > 0 ? "ascending" : "descending";
  });
  const body = emptied("rows");
  for (const row of visible) {
    const line = Object.assign(add(body, "tr"), { row, onclick: onRowClick(() => choose(row)) });
    const cells = columns.map(([, kind, text]) => add(line, "td", text(row), { class: kind }));
    addRadio(cells[0], "chosen", `Choose ${row.name}`, () => choose(row));
    cells[0].append(` ${row.number}`);
    if (row.measured) add(cells[1], "span", "measured", { class: "mark" });
    if (row.mark) add(cells[2], "span", row.mark, { class: "mark" });
    if (row.miss) add(cells[3], "span", row.miss, { class: "mark miss" });
    addRadio(add(line, "td"), "other", `Compare with ${row.name}`, () => {
      state.other = row;
      drawChoice();
    });
  }
  byId("longer").disabled = visible.length === sorted.length;
}

function drawChoice() {
  const { chosen } = state, other = chosen && otherOf(chosen);
  for (const line of byId("rows").children) {
    line.classList.toggle("chosen", line.row === chosen);
    line.querySelector("[name=chosen]").checked = line.row === chosen;
    line.querySelector("[name=other]").checked = line.row === (state.other ?? other);
  }
  drawDecision(chosen, other);
  drawComparison(chosen, other);
  Object.assign(chart, { rows: state.shown, marked: [chosen, other] });
  drawChart();
  writeAddress();
  resetCopyButtons();
}

function choose(row) {
  state.own = state.chosen = row;
  emptied("alerts");
  if (![...byId("rows").children].some((line) => line.row === row)) drawTable();
  drawChoice();
}

function applyFilters() {
  const passed = passing(), pick = pickOf(passed);
  state.chosen = passed.includes(state.own) ? state.own : pick;
  state.shown = folded(passed, pick);
  byId("count").textContent = (byId("free").validity.badInput ? "The free memory is not a number, and is ignored. " : "")
    + `${whole(state.shown.length)} to choose from, of ${whole(passed.length)} that pass.`;
  byId("partial").hidden = !mayMiss(pick);
  byId("search").textContent = filteredSearch();
  chart.view = null;
  drawTable();
  drawChoice();
}

// By its name, so that a link outlives a new search. One type can be listed twice, at two prices.
function addressOf(which) {
  const twins = report.sizes.filter((each) => each.name === which.name);
  return which.name.replace(" \u00d7 ", "x") + (twins[0] === which ? "" : `-${twins.indexOf(which) + 1}`);
}

function writeAddress() {
  const query = new URLSearchParams();
  if (report.sizes.length > 1) query.set("on", addressOf(size));
  if (state.own && state.own === state.chosen) query.set("layout", state.own.address);
  if (state.other) query.set("versus", state.other.address);
  for (const box of boxes()) if (box.checked) query.append(box.name, box.value);
  if (byId("free").value) query.set("free", byId("free").value);
  if (byId("variants").checked) query.set("variants", "all");
  history.replaceState(null, "", `#${query}`);
  byId("link").textContent = location.href;
}

function show(query) {
  const alerts = emptied("alerts"), alert = (text) => add(alerts, "p", text, { class: "note grave" });
  const linked = report.sizes.find((each) => each.plan && addressOf(each) === query.get("on"));
  if (query.has("on") && !linked) {
    alert(`The link names devices that this page does not list: ${query.get("on")}`);
    query = new URLSearchParams();
  }
  const wanted = linked ?? report.sizes[report.answer];
  if (wanted !== size) drawPlan(wanted);
  [state.own, state.other] = ["layout", "versus"].map((name) => {
    const row = query.has(name) ? rows.find((each) => each.address === query.get(name)) : null;
    if (row === undefined) alert(`The link names a layout that this page does not list: ${query.get(name)}`);
    return row;
  });
  for (const box of boxes()) {
    box.checked = query.getAll(box.name).includes(box.value);
    if (box.checked && box.closest("details")) byId("more").open = true;
  }
  byId("free").value = Number.isFinite(parseFloat(query.get("free"))) ? parseFloat(query.get("free")) : "";
  byId("variants").checked = query.has("variants");
  applyFilters();
  if (state.own && state.own !== state.chosen) alert(`The link's filters hide its layout, ${state.own.name}.`);
}

function drawNotes() {
  const notes = emptied("notes"), changes = emptied("changes");
  byId("shortfall").textContent = size.why_none;
  for (const note of plan.notes.filter((each) => each !== plan.unchecked && !report.reasons.includes(each))) {
    add(notes, "p", note, { class: plan.warnings.includes(note) ? "note" : "note slight" });
  }
  byId("script").hidden = !plan.verdict;
  byId("verdict").textContent = (plan.verdict ?? "") + (report.changes.length ? " To get the best:" : "");
  for (const change of report.changes) add(changes, "li", change);
  const pins = Object.entries(plan.pins).map((pin) => pin.join("="));
  const kinds = plan.dimensions.filter((each) => each.identifies).map((each) => each.name).join(", ");
  byId("listed").textContent = [
    `${whole(plan.fitting)} of ${whole(plan.evaluated)} layouts that were evaluated under ${plan.framework} fit.`,
    pins.length ? `Pinned: ${pins.join(" ")}.` : "Nothing is pinned.",
    plan.trials && `${plural(plan.trials, "trial")}.`,
    plan.fitting ? `Layouts that agree in ${kinds} are of one kind, and #3.2 is a variant of #3. Listed are those that are the fastest under some filter.`
      : "The leanest are listed.",
  ].filter(Boolean).join(" ");
}

function drawHead() {
  const head = emptied("head");
  for (const [heading, kind, , key] of tableColumns()) {
    const cell = add(head, "th", key ? "" : heading, { class: kind, scope: "col" });
    if (!key) continue;
    add(cell, "button", heading, { type: "button" }).onclick = () => {
      Object.assign(state, { sort: heading, direction: heading === state.sort ? -state.direction : 1 });
      drawTable();
      drawChoice();
    };
  }
  add(head, "th", "vs", { class: "count", scope: "col", title: "The layout to compare with" });
  asOneStop(head);
}

function drawPlan(of) {
  setSize(of);
  Object.assign(state, { sort: "#", direction: 1, length: PAGE_ROWS });
  markSize();
  drawNotes();
  drawFilters();
  drawHead();
}

function watchControls() {
  byId("filters").oninput = applyFilters;
  byId("filters").onsubmit = (event) => event.preventDefault();
  byId("clear").onclick = () => {
    byId("filters").reset();
    applyFilters();
  };
  byId("longer").onclick = () => {
    state.length *= 4;
    drawTable();
    drawChoice();
  };
  byId("skip").onclick = () => (byId("rows").querySelector("[name=chosen]:checked") ?? byId("clear")).focus();
  for (const [button, source] of [["copy", "command"], ["copy-link", "link"], ["copy-search", "search"]]) copies(byId(button), byId(source));
  asOneStop(byId("zoom"));
  watchChart(choose);
  keepSteady();
}

load().then(() => {
  drawAnswer();
  drawSizes((picked) => picked === size || show(new URLSearchParams({ on: addressOf(picked) })));
  if (report.sizes[report.answer].plan) {
    watchControls();
    onhashchange = () => show(new URLSearchParams(location.hash.slice(1)));
    onhashchange();
  } else {
    for (const part of document.querySelectorAll(".actions, #decision, #explore")) part.hidden = true;
  }
  document.querySelector("main").ariaBusy = "false";
});
