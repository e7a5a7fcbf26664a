// The data of the size on show as rows, and what the other parts share. Text reaches the page as text, never as markup.
let report, size, plan, rows;
const byId = (id) => document.getElementById(id);
const SVG_TAGS = ["svg", "line", "text", "circle", "rect", "path"];

function add(parent, tag, text = "", attributes = {}) {
  const space = SVG_TAGS.includes(tag) ? "2000/svg" : "1999/xhtml";
  const element = parent.appendChild(document.createElementNS(`http://www.w3.org/${space}`, tag));
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function emptied(id) {
  byId(id).replaceChildren();
  return byId(id);
}

function addRow(table, heading, cells, tag = "td") {
  const line = add(table, "tr");
  add(line, "th", heading, { scope: tag === "td" ? "row" : "col" });
  return cells.map((text) => add(line, tag, text));
}

const whole = (value) => Math.round(value).toLocaleString("en");
const digits = (value, count = 3) => (value >= 10 ** (count - 1) ? whole(value) : value.toPrecision(count));
const percent = (share) => `${(share * 100).toFixed(1)}%`;
const plural = (count, word) => `${whole(count)} ${word}${count === 1 ? "" : "s"}`;
const extent = (values) => values.reduce(([low, high], each) => [Math.min(low, each), Math.max(high, each)], [Infinity, -Infinity]);

function duration(seconds) {
  const [unit, length] = [["h", 3600], ["min", 60]].find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${digits(seconds / length)} ${unit}`;
}

const SPLITS = ["first_stage_layers", "last_stage_layers", "pipeline_layout"];
const stagesOf = (row) => row.stages.map((series) => plan.pool[series]);

// 9, 10, 10, 11 as 9 + 2×10 + 11.
function runsOf(counts) {
  const starts = [...counts.keys()].filter((at) => counts[at] !== counts[at - 1]);
  return starts.map((start, at) => {
    const length = (starts[at + 1] ?? counts.length) - start;
    return `${length > 1 ? `${length}\u00d7` : ""}${counts[start]}`;
  }).join(" + ");
}

class Row {
  constructor(at) {
    this.at = at;
    for (const [name, column] of Object.entries(plan.rows)) this[name] = column[at];
    this.isYours = this.number === "yours";
    this.name = this.isYours ? "yours" : `#${this.number}`;
    this.tokensPerS = (plan.global_batch * plan.seq_len) / this.step_s;
    this.range = this.measured?.range_s ?? [this.step_s / (1 + plan.error), this.step_s * (1 + plan.error)];
    this.runs = this.free_gib >= 0 && !this.failed;
    // As the limits are judged: with failures and saves to disk, if their rate is known.
    const ends = report.tokens && this.runs && this.losses !== null;
    this.trainingDays = ends ? report.tokens / this.tokensPerS / 86400 : null;
    this.days = ends ? this.trainingDays * (this.losses?.[0][1] ?? 1) : null;
    this.isLate = this.runs && (this.days ?? Infinity) > (report.deadline_days ?? Infinity);
    this.isDear = this.runs && costOf(this.days ?? Infinity) > (report.max_cost ?? Infinity);
  }

  value(dimension) { return dimension.values[dimension.column[this.at]]; }
  text(name) { return this.value(plan.dimensions.find((each) => each.name === name)).text; }
  get named() { return plan.dimensions.filter((each) => this.value(each).named); }
  get label() { return this.named.map((each) => `${each.name}=${this.value(each).text}`).join(" "); }
  // By its values, so that a link outlives a new search.
  get address() { return this.isYours ? "yours" : this.label; }

  // Those that tell it from other layouts.
  get options() {
    const [splits, others] = [true, false].map((is) => this.named.filter((each) => !each.heading && each.values.length > 1 && SPLITS.includes(each.name) === is));
    const how = splits.some((each) => each.name === "pipeline_layout") ? "pipeline string" : "stages";
    return [...others.map((each) => this.value(each).tag), ...(splits.length ? [`${how} ${runsOf(stagesOf(this)[0])}`] : [])].join(", ");
  }

  get brief() {
    const counts = this.named.filter((each) => each.heading).map((each) => `${each.heading}\u00a0${this.value(each).text}`);
    return [...counts, this.options].filter(Boolean).join(", ");
  }

  get miss() { return this.isLate ? "late" : this.isDear ? "too dear" : ""; }

  get mark() {
    if (this.failed) return this.failed;
    if (this.free_gib < 0) return "too big";
    return this.free_gib < plan.tight_gib || !this.survives ? "tight" : "";
  }
}

const costOf = (days) => days * 24 * plan.devices * size.price;
const hasPrice = () => report.sizes[0].price !== null;
const daysText = (days) => (days === null ? "\u2013" : days >= 100 ? whole(days) : String(Number(days.toPrecision(3))));
const costText = (days) => (days === null ? "\u2013" : whole(costOf(days)));
const shellText = (words, between) => ["hf-autosettings search", ...size.search, ...words].join(between);

async function load() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (char) => char.charCodeAt(0));
  report = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function setSize(to) {
  [size, plan] = [to, to.plan];
  rows = to.rows ??= plan.rows.number.map((_, at) => new Row(at));
}
