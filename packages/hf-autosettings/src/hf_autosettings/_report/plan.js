// The plan's data as rows, and what the other parts share. Text reaches the page as text, never as markup.
let plan, rows;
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
  const [unit, size] = [["h", 3600], ["min", 60]].find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${digits(seconds / size)} ${unit}`;
}

class Row {
  constructor(at) {
    this.at = at;
    for (const [name, column] of Object.entries(plan.rows)) this[name] = column[at];
    this.isYours = this.number === "yours";
    this.name = this.isYours ? "yours" : `#${this.number}`;
    this.tokensPerS = (plan.global_batch * plan.seq_len) / this.step_s;
    this.range = this.measured?.range_s ?? [this.step_s / (1 + plan.error), this.step_s * (1 + plan.error)];
    this.days = plan.budget && plan.budget.tokens / this.tokensPerS / 86400;
    this.runs = this.free_gib >= 0 && !this.failed;
  }

  value(dimension) { return dimension.values[dimension.column[this.at]]; }
  text(name) { return this.value(plan.dimensions.find((each) => each.name === name)).text; }
  get named() { return plan.dimensions.filter((each) => this.value(each).named); }
  get label() { return this.named.map((each) => `${each.name}=${this.value(each).text}`).join(" "); }
  get options() { return this.named.filter((each) => !each.heading).map((each) => this.value(each).tag).join(", "); }
  // By its values, so that a link outlives a new search.
  get address() { return this.isYours ? "yours" : this.label; }

  get mark() {
    if (this.failed) return `trial: ${this.failed}`;
    if (this.free_gib < 0) return "too big";
    return this.free_gib < plan.tight_gib || !this.survives ? "tight" : "";
  }
}

const costOf = (days) => days * 24 * plan.devices * plan.budget.price_per_device_hour;
const hasPrice = () => typeof plan.budget?.price_per_device_hour === "number";

async function load() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (char) => char.charCodeAt(0));
  plan = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  rows = plan.rows.number.map((_, at) => new Row(at));
}
