// The top of the page: what to run, how sure that is, why, and what it costs.
function factsOf(row) {
  const between = (scale, show) => row.range.map((seconds) => show(scale(seconds / row.step_s))).join(" to ");
  const facts = [
    [row.measured ? "Step, measured" : "Step", `${digits(row.step_s, 4)} s`, between((by) => by * row.step_s, digits)],
    ["Tokens a second", whole(row.tokensPerS), ""],
    ["TFLOP/s a device", digits(row.tflops_per_device / row.step_s), `MFU ${percent(row.mfu / row.step_s)}, in ${row.text("dtype")}`],
    ["Free memory", `${row.free_gib.toFixed(1)} GiB`, `tensors peak at ${row.peak_gib.toFixed(1)}`],
  ];
  const without = plan.job_mtbf_hours ? ", without failures" : "";
  if (plan.budget) facts.push([`Days${without}`, digits(row.days), between((by) => by * row.days, digits)]);
  if (hasPrice()) facts.push([`Cost${without}`, whole(costOf(row.days)), between((by) => costOf(by * row.days), whole)]);
  return facts;
}

function warningOf(row) {
  if (row.failed) return `Its trial did not run (${row.failed}), so do not trust these figures.`;
  if (row.free_gib < 0) return `It does not fit: it needs ${digits(-row.free_gib)} GiB more on each device.`;
  if (!row.survives) return `It runs out of memory before the busiest device gets ${plan.imbalance} times its share of the tokens.`;
  return row.mark && "It is a tight fit, and may run out of memory. Try it before a long run.";
}

function howSure(row) {
  if (row.measured) {
    return `A trial measured its step time${row.measured.memory ? " and its memory" : ". Its memory is predicted"}. `
      + "The range is from the fastest step to the slowest.";
  }
  const basis = plan.unchecked?.replaceAll("`", "") ?? `On measured runs of this device and framework, four in five predictions were within ${percent(plan.error)}.`;
  if (plan.trials) return `These figures are predicted, and cannot be ranked against the measured ones. ${basis}`;
  const close = new Set(rows.filter((each) => each.runs && !each.isYours && each.step_s <= row.range[1]).map((each) => each.kind));
  close.delete(row.kind);
  const rivals = row === rows[0] && close.size
    ? ` The step's range takes in ${plural(close.size, "other kind")} of layout, so measure the best few with --type mixed.` : "";
  return `These figures are predicted. ${basis}${rivals}`;
}

function whyOf(row, other) {
  if (!other) return "";
  if (!row.measured !== !other.measured) return `Only one of it and ${other.name} was measured, so their times do not compare.`;
  const [fast, slow] = row.step_s <= other.step_s ? [row, other] : [other, row];
  const gaps = plan.causes.map((cause, at) => [slow.causes[at] - fast.causes[at], cause]).sort((a, b) => b[0] - a[0]);
  const loss = slow.step_s / fast.step_s - 1;
  const where = gaps.slice(0, 2).filter(([gap]) => gap > Math.max(gaps[0][0] / 10, 0)).map(([gap, cause]) => `${digits(gap, 2)} s more on ${cause}`);
  const room = other.free_gib - row.free_gib;
  const memory = Math.abs(room) < 0.05 ? "" : ` It leaves ${Math.abs(room).toFixed(1)} GiB ${room < 0 ? "more" : "less"} free than ${other.name}.`;
  if (loss < 0.0005) return `It is as fast as ${other.name}.${memory}`;
  const lead = fast === row ? `It beats ${other.name}, whose step takes ${percent(loss)} longer` : `Its step takes ${percent(loss)} longer than that of ${other.name}`;
  return `${lead}${where.length && !row.measured ? `, with ${where.join(" and ")}` : ""}.${memory}`;
}

function drawFailures(row) {
  const box = emptied("failures");
  if (!plan.job_mtbf_hours) return;
  add(box, "h3", `With a failure every ${duration(plan.job_mtbf_hours * 3600)}, and a checkpoint of ${digits(row.checkpoint_gb)} GB`);
  if (!row.losses) return void add(box, "p", "It is too slow to get from one save to the next.");
  const table = add(box, "table");
  addRow(table, "Saving", ["Every", "Time lost", plan.budget && "Days", hasPrice() && "Cost"].filter(Boolean), "th");
  row.losses.forEach(([steps, stretch], at) => {
    const days = row.days * stretch;
    const cells = [`${plural(steps, "step")} (${duration(steps * row.step_s)})`, percent(1 - 1 / stretch)];
    addRow(table, ["To disk", "Snapshots"][at], [...cells, plan.budget && digits(days), hasPrice() && whole(costOf(days))].filter(Boolean));
  });
}

// The text to copy, and what to say above it.
function launchOf(row) {
  if (!row) return ["", "No layout is chosen."];
  if (row.isYours) return ["", "This is your script's layout."];
  if (!row.runs) return ["", "There is nothing to launch."];
  if (!plan.emits) return [row.label, `There are no flags for ${plan.framework}. Set these in your script.`];
  const lines = plan.commands[row.at]?.lines;
  if (lines) return [lines.map((line) => plan.pool[line]).join("\n"), ""];
  const pins = plan.dimensions.map((each) => row.value(each).pin);
  return [[...pins, `--emit ${plan.framework}`].join(" \\\n  "), "The page holds the commands of the faster layouts. To print this one's, add these flags to your search."];
}

function drawDecision(row, other) {
  const [command, instead] = launchOf(row);
  byId("command").textContent = command;
  byId("command").hidden = byId("copy").disabled = !command;
  byId("copy").textContent = "Copy";
  byId("instead").textContent = instead;
  const [before, warnings, facts] = ["before", "warnings", "facts", "label", "sure", "why", "failures"].map(emptied);
  if (!row) return void (byId("chosen").textContent = "No layout passes the filters");

  const standing = row === rows[0] && row.runs ? (row.measured ? ", the fastest that was measured" : ", the first pick") : "";
  byId("chosen").textContent = row.isYours ? "Your script's layout" : `Layout ${row.name}${standing}`;
  byId("label").textContent = row.label;
  if (row.mark) add(warnings, "p", warningOf(row), { class: row.mark === "tight" ? "note" : "note grave" });
  for (const [name, value, range] of factsOf(row)) {
    const fact = add(facts, "div");
    add(fact, "dt", name);
    add(add(fact, "dd", value), "small", range);
  }
  byId("sure").textContent = howSure(row);
  byId("why").textContent = whyOf(row, other);
  drawFailures(row);
  for (const note of (row.runs && plan.commands[row.at]?.notes) || []) add(before, "li", plan.pool[note]);
}
