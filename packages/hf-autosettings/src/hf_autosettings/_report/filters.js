// The filters. Each stands for a pin, and finds what a search with that pin does.
const boxes = () => [...byId("filters").querySelectorAll("fieldset input")];
const ticked = (name) => boxes().filter((box) => box.checked && box.name === name);
const freeGib = () => (byId("free").value === "" ? null : byId("free").valueAsNumber);
const tickedDimensions = () => plan.dimensions.filter((each) => ticked(each.name).length);

function addBoxes(parent, name, options) {
  if (!options.length) return;
  const group = add(byId(parent), "fieldset");
  add(group, "legend", name);
  const list = add(group, "div");
  for (const [value, at] of options) {
    const label = add(list, "label");
    add(label, "input", "", { type: "checkbox", name, value }).at = at;
    label.append(` ${value}`);
  }
}

function drawFilters() {
  const groups = ["main-filters", "more-filters"].map(emptied);
  for (const { name, filter, values } of plan.dimensions) {
    if (filter && values.length > 1) addBoxes(`${filter}-filters`, name, values.map(({ text }, at) => [text, at]));
  }
  const isUsed = (at) => plan.avoidable[at] && rows.some((row) => row.extras & (1 << at));
  addBoxes("more-filters", "without", [...plan.avoidable.keys()].filter(isUsed).map((at) => [plan.avoidable[at].name, at]));
  byId("more").hidden = !byId("more-filters").children.length;
  groups.forEach(asOneStop);
}

function passing() {
  const tests = tickedDimensions().map((each) => [each.column, ticked(each.name).map((box) => box.at)]);
  const avoided = ticked("without").reduce((bits, box) => bits | (1 << box.at), 0), free = freeGib() ?? -Infinity;
  return rows.filter((row) => row.free_gib >= free && !(row.extras & avoided) && tests.every(([column, wanted]) => wanted.includes(column[row.at])));
}

// As a search picks: what was measured, or else the plainest of the safe layouts that tie with the fastest.
function pickOf(passed) {
  const running = passed.filter((row) => row.runs && !row.isYours);
  if (running[0] === rows[0] || running[0]?.measured) return running[0];
  const safe = running.filter((row) => row.safe), [fastest] = extent(safe.map((row) => row.step_s));
  const tied = safe.filter((row) => row.step_s <= fastest * (1 + plan.tie_share));
  return tied.sort((a, b) => a.complications - b.complications || a.step_s - b.step_s)[0] ?? running[0] ?? passed[0];
}

function mayMiss(pick) {
  const on = boxes().filter((box) => box.checked), hasMargin = freeGib() !== null;
  if (!plan.fitting || (on.length < 2 && !hasMargin) || freeGib() >= plan.memory_gib) return false;
  // Speed is traded for memory only within what the main filters tell apart.
  if (hasMargin && on.some((box) => box.closest("details"))) return true;
  return (pick?.runs ? pick.step_s : Infinity) > (plan.complete_below_s ?? Infinity);
}

function filteredSearch() {
  const pins = { ...plan.pinned };
  for (const each of tickedDimensions()) pins[each.flag] = ticked(each.name).map((box) => each.values[box.at].word).join(",");
  for (const box of ticked("without")) Object.assign(pins, plan.avoidable[box.at].pins);
  pins["--min-free-gib"] = freeGib() ?? plan.min_free_gib;
  return shellText(Object.entries(pins).filter(([, word]) => word !== null).map((pin) => pin.join(" ")), " ");
}
