// The filters, the table, and the address, which holds all that the reader has chosen.
const PAGE_ROWS = 15;
const state = { chosen: null, other: null, sort: "#", direction: 1, length: PAGE_ROWS, shown: [] };
const boxesOf = (dimension) => [...byId("filters").querySelectorAll(`input[name="${dimension.name}"]`)];
const varying = () => plan.dimensions.filter((each) => each.values.length > 1);

// A heading, a class, a cell's text, and the number that it sorts by.
function tableColumns() {
  const dimensions = plan.dimensions.filter((each) => each.heading && (each.values.length > 1 || each.values[0].named));
  return [
    ["#", "", () => "", (row) => row.at],
    ["step s", "", (row) => digits(row.step_s, 4), (row) => row.step_s],
    ["free GiB", "", (row) => row.free_gib.toFixed(1), (row) => row.free_gib],
    ["TFLOP/s", "wide", (row) => digits(row.tflops_per_device / row.step_s), (row) => row.tflops_per_device / row.step_s],
    plan.budget && ["days", "wide", (row) => digits(row.days), (row) => row.days],
    hasPrice() && ["cost", "wide", (row) => whole(costOf(row.days)), (row) => row.days],
    ...dimensions.map((each) => [each.heading, "wide", (row) => row.value(each).text, (row) => each.column[row.at]]),
    ["options", "wide words", (row) => row.options],
    ["layout", "narrow words", (row) => row.label],
  ].filter(Boolean);
}

function passing() {
  const tests = varying().map((each) => [each.column, boxesOf(each).map((box) => box.checked)]).filter(([, ticked]) => ticked.includes(true));
  const free = byId("free").value === "" ? -Infinity : byId("free").valueAsNumber;
  return rows.filter((row) => row.free_gib >= free && tests.every(([column, ticked]) => ticked[column[row.at]]));
}

// Variants are folded after the filters, so a kind shows its fastest that passes them.
function folded(passed) {
  if (byId("variants").checked || !plan.fitting) return passed;
  const [seen, sound] = [new Set(), new Set()];
  return passed.filter((row) => {
    // One that may not run hides none that does.
    const isSound = !row.mark, isFirst = !(isSound ? sound : seen).has(row.kind);
    seen.add(row.kind);
    if (isSound) sound.add(row.kind);
    return isFirst || row.measured || row.failed || row === state.chosen || row === state.other;
  });
}

function otherOf(row) {
  if (state.other && state.other !== row) return state.other;
  return row === rows[0] ? rows.find((each) => each.isYours) ?? rows.find((each) => each !== row && !each.failed) : rows[0];
}

function addRadio(cell, name, label, pick) {
  const radio = add(cell, "input", "", { type: "radio", name, "aria-label": label });
  radio.onchange = pick;
  radio.onclick = (event) => event.stopPropagation();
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
    const line = Object.assign(add(body, "tr"), { row, onclick: () => getSelection().isCollapsed && choose(row) });
    const cells = columns.map(([, kind, text]) => add(line, "td", text(row), { class: kind }));
    addRadio(cells[0], "chosen", `Choose ${row.name}`, () => choose(row));
    cells[0].append(` ${row.number}`);
    if (row.measured) add(cells[1], "span", "measured", { class: "mark" });
    if (row.mark) add(cells[2], "span", row.mark, { class: "mark" });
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
}

function choose(row) {
  state.chosen = row;
  emptied("alerts");
  if (![...byId("rows").children].some((line) => line.row === row)) drawTable();
  drawChoice();
}

function applyFilters() {
  const passed = passing();
  // What the filters hide is never left on offer.
  if (!passed.includes(state.chosen)) state.chosen = passed.find((row) => row.runs && !row.isYours) ?? passed[0];
  state.shown = folded(passed);
  const isPartial = varying().some((each) => !each.decides && boxesOf(each).some((box) => box.checked));
  byId("count").textContent = (byId("free").validity.badInput ? "The free memory is not a number, and is ignored. " : "")
    + `${whole(state.shown.length)} to choose from, of ${whole(passed.length)} that pass.`
    + (isPartial ? " A layout that another of its kind beats is not listed. To see those too, pin these values in the search." : "");
  chart.view = null;
  drawTable();
  drawChoice();
}

function writeAddress() {
  const query = new URLSearchParams();
  if (state.chosen) query.set("layout", state.chosen.address);
  if (state.other) query.set("versus", state.other.address);
  for (const box of varying().flatMap(boxesOf)) if (box.checked) query.append(box.name, box.value);
  if (byId("free").value) query.set("free", byId("free").value);
  if (byId("variants").checked) query.set("variants", "all");
  history.replaceState(null, "", `#${query}`);
}

function readAddress() {
  const query = new URLSearchParams(location.hash.slice(1)), alerts = emptied("alerts");
  [state.chosen, state.other] = ["layout", "versus"].map((name) => {
    const row = query.has(name) ? rows.find((each) => each.address === query.get(name)) : null;
    if (row === undefined) add(alerts, "p", `The link names a layout that this page does not list: ${query.get(name)}`, { class: "note grave" });
    return row;
  });
  for (const box of varying().flatMap(boxesOf)) {
    box.checked = query.getAll(box.name).includes(box.value);
    if (box.checked && box.closest("details")) byId("more").open = true;
  }
  byId("free").value = Number.isFinite(parseFloat(query.get("free"))) ? parseFloat(query.get("free")) : "";
  byId("variants").checked = query.has("variants");
  const linked = state.chosen;
  applyFilters();
  if (linked && linked !== state.chosen) add(alerts, "p", `The link's filters hide its layout, ${linked.name}.`, { class: "note grave" });
}

function drawHeader() {
  const pins = Object.entries(plan.pins).map(([name, values]) => `${name}=${values.map((each) => each ?? "none").join(",")}`);
  byId("summary").textContent = [
    `${whole(plan.model.parameters)} parameters under ${plan.framework}, ${whole(plan.global_batch)} sequences of ${whole(plan.seq_len)} tokens a step.`,
    pins.length ? `Pinned: ${pins.join(" ")}.` : "Nothing is pinned.",
    plan.budget && `The run has ${plan.budget.tokens.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 6 })} tokens`
      + (hasPrice() ? `, at ${plan.budget.price_per_device_hour} a device-hour.` : "."),
    plan.trials && `${plural(plan.trials, "trial")}.`,
  ].filter(Boolean).join(" ");
  if (plan.shortfall) byId("decision").before(add(document.body, "p", plan.shortfall, { class: "note grave", id: "shortfall" }));
  for (const note of plan.notes.filter((each) => each !== plan.unchecked)) {
    add(byId("notes"), "p", note, { class: plan.warnings.includes(note) ? "note" : "note slight" });
  }
  byId("script").hidden = !plan.verdict;
  byId("verdict").textContent = (plan.verdict ?? "") + (plan.changes.length ? " To get the best:" : "");
  for (const change of plan.changes) add(byId("changes"), "li", change);
  const kinds = plan.dimensions.filter((each) => each.identifies).map((each) => each.name).join(", ");
  byId("listed").textContent = [
    `${whole(plan.fitting)} of ${whole(plan.evaluated)} layouts that were evaluated for this page fit.`,
    plan.job_mtbf_hours && plan.budget ? "The table's days leave out failures." : "",
    plan.fitting ? `Layouts that agree in ${kinds} are of one kind, and #3.2 is a variant of #3. Listed are all that no other of their kind beats in both time and memory.`
      : "The leanest are listed.",
    ...plan.caveats,
  ].join(" ");
}

function drawControls() {
  for (const dimension of varying()) {
    const group = add(byId(dimension.decides ? "main-filters" : "more-filters"), "fieldset");
    add(group, "legend", dimension.name);
    for (const { text } of dimension.values) {
      const label = add(group, "label");
      add(label, "input", "", { type: "checkbox", name: dimension.name, value: text });
      label.append(` ${text}`);
    }
  }
  byId("more").hidden = !byId("more-filters").children.length;
  for (const [heading, kind, , key] of tableColumns()) {
    const cell = add(byId("head"), "th", key ? "" : heading, { class: kind, scope: "col" });
    if (!key) continue;
    add(cell, "button", heading, { type: "button" }).onclick = () => {
      Object.assign(state, { sort: heading, direction: heading === state.sort ? -state.direction : 1 });
      drawTable();
      drawChoice();
    };
  }
  add(byId("head"), "th", "vs", { scope: "col", title: "The layout to compare with" });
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
  byId("copy").onclick = () => {
    // The clipboard API is absent on plain http, where a report is often served.
    getSelection().selectAllChildren(byId("command"));
    const isCopied = document.execCommand("copy");
    if (isCopied) getSelection().removeAllRanges();
    byId("copy").textContent = isCopied ? "Copied" : "Press Ctrl-C";
  };
}

load().then(() => {
  drawHeader();
  drawControls();
  watchChart(choose);
  readAddress();
  onhashchange = readAddress;
  document.querySelector("main").ariaBusy = "false";
});
