// The top of the page: what to run, how sure that is, why, and what it costs.
function factsOf(row) {
  const between = (scale, show) => row.range.map((seconds) => show(scale(seconds / row.step_s))).join(" to ");
  const facts = [
    [row.measured ? "Step, measured" : "Step", `${digits(row.step_s, 4)} s`, between((by) => by * row.step_s, digits)],
    ["Tokens a second", whole(row.tokensPerS), ""],
    ["TFLOP/s a device", digits(row.tflops_per_device / row.step_s), `MFU ${percent(row.mfu / row.step_s)}, in ${row.text("dtype")}`],
    ["Free memory", `${row.free_gib.toFixed(1)} GiB`, `tensors peak at ${row.peak_gib.toFixed(1)}`],
  ];
  const counted = report.has_failures ? ", with failures" : "";
  const ofRun = (name, show) => [name + counted, show(row.days), row.days && between((by) => by * row.days, show)];
  if (report.tokens) facts.push(ofRun("Days", daysText));
  if (hasPrice()) facts.push(ofRun("Cost", costText));
  return facts;
}

function warningOf(row) {
  if (row.failed) return `It did not or cannot run (${row.failed}), so do not trust these figures.`;
  if (row.free_gib < 0) return `It does not fit: it needs ${digits(-row.free_gib)} GiB more on each device.`;
  if (!row.survives) return `It runs out of memory before the busiest device gets ${plan.imbalance} times its share of the tokens.`;
  return row.mark && "It is a tight fit, and may run out of memory. Try it before a long run.";
}

function missOf(row) {
  if (row.days === null) return "It is too slow to get from one save to the next.";
  if (row.isLate) return `It misses the deadline of ${report.deadline_days} days: it takes ${daysText(row.days - report.deadline_days)} more.`;
  return `It costs ${whole(costOf(row.days) - report.max_cost)} more than the limit of ${whole(report.max_cost)}.`;
}

function howSure(row) {
  if (row.measured) {
    return `A trial measured its step time${row.measured.memory ? " and its memory" : ". Its memory is predicted"}. `
      + "The range is from the fastest step to the slowest.";
  }
  const basis = plan.unchecked?.replaceAll("`", "") ?? `Expect four runs in five within ${percent(plan.error)} of them.`;
  if (plan.trials) return `These figures are predicted, and cannot be ranked against the measured ones. ${basis}`;
  const close = new Set(rows.filter((each) => each.runs && !each.isYours && each.step_s <= row.range[1]).map((each) => each.kind));
  close.delete(row.kind);
  const rivals = row === rows[0] && close.size
    ? ` The step's range takes in ${plural(close.size, "other kind")} of layout, so measure the best few with --type mixed.` : "";
  return `These figures are predicted. ${basis}${rivals}`;
}

// The largest causes of the gap in each direction, and the rest as one, so that they add up to it.
function gapsOf(slow, fast) {
  const gaps = plan.causes.map((cause, at) => [slow.causes[at] - fast.causes[at], cause]);
  const least = Math.max(...gaps.map(([gap]) => Math.abs(gap))) / 10;
  const [more, less] = [1, -1].map((sign) => gaps.filter(([gap]) => sign * gap > least).sort((a, b) => sign * (b[0] - a[0])).slice(0, 2));
  const rest = [...more, ...less].reduce((left, [gap]) => left - gap, slow.step_s - fast.step_s);
  if (Math.abs(rest) > (slow.step_s - fast.step_s) / 10) (rest > 0 ? more : less).push([rest, "all else"]);
  const list = (some, word) => new Intl.ListFormat("en-GB").format(some.map(([gap, cause]) => `${digits(Math.abs(gap), 2)} s ${word} on ${cause}`));
  return [list(more, "more"), list(less, "less")].filter(Boolean).join(", but ");
}

function whyOf(row, other) {
  if (!row || !other) return "";
  if (!row.measured !== !other.measured) return `Only one of ${row.name} and ${other.name} was measured, so their times do not compare.`;
  const [fast, slow] = row.step_s <= other.step_s ? [row, other] : [other, row];
  const loss = slow.step_s / fast.step_s - 1, room = slow.free_gib - fast.free_gib;
  const memory = Math.abs(room) < 0.05 ? "" : ` It leaves ${Math.abs(room).toFixed(1)} GiB ${room > 0 ? "more" : "less"} free.`;
  const subject = slow.isYours ? "Yours" : slow.name;
  if (loss < 0.0005) return `${subject} is as fast as ${fast.name}.${memory}`;
  return `${subject} takes ${percent(loss)} longer a step than ${fast.name}${row.measured ? "" : `: ${gapsOf(slow, fast)}`}.${memory}`;
}

function drawFailures(row) {
  const box = emptied("failures");
  if (!plan.job_mtbf_hours || !row.runs) return;
  add(box, "h3", `With a failure every ${duration(plan.job_mtbf_hours * 3600)}, and a checkpoint of ${digits(row.checkpoint_gb)} GB`);
  if (!row.losses) return void add(box, "p", "It is too slow to get from one save to the next.");
  const table = add(box, "table");
  const ofRun = (days) => [report.tokens && daysText(days), hasPrice() && costText(days)].filter(Boolean);
  addRow(table, "Saving", ["Every", "Time lost", report.tokens && "Days", hasPrice() && "Cost"].filter(Boolean), "th");
  row.losses.forEach(([steps, stretch], at) => {
    const cells = [`${plural(steps, "step")} (${duration(steps * row.step_s)})`, percent(1 - 1 / stretch)];
    addRow(table, ["To disk", "Snapshots"][at], [...cells, ...ofRun(row.trainingDays * stretch)]);
  });
  if (report.tokens) addRow(table, "If nothing fails", ["never", percent(0), ...ofRun(row.trainingDays)]);
}

// The text to copy, and what to say above it.
function launchOf(row) {
  if (!row) return ["", "No layout is chosen."];
  if (row.isYours) return ["", "This is your script's layout."];
  if (!row.runs) return ["", "There is nothing to launch."];
  if (!plan.emits) return [row.label, `There are no ${plan.framework} flags for this job. Set these in your script.`];
  const lines = plan.commands[row.at]?.lines;
  if (lines) return [lines.map((line) => plan.pool[line]).join("\n"), ""];
  const pins = plan.dimensions.map((each) => `${each.flag} ${row.value(each).word}`);
  const search = shellText([...pins, "--min-free-gib 0", `--emit ${plan.framework}`], " \\\n  ");
  return [search, "The page holds the commands of the faster layouts. This search prints this one's."];
}

function drawDecision(row, other) {
  const [command, instead] = launchOf(row);
  byId("command").textContent = command;
  byId("command").hidden = byId("copy").disabled = !command;
  byId("instead").textContent = instead;
  byId("why").textContent = byId("versus").textContent = whyOf(row, other);
  const [before, warnings, facts] = ["before", "warnings", "facts", "label", "sure", "failures"].map(emptied);
  if (!row) return void (byId("chosen").textContent = "No layout passes the filters");

  const standing = row === rows[0] && row.runs ? (row.measured ? ", the fastest that was measured" : ", the first pick") : "";
  byId("chosen").textContent = row.isYours ? "Your script's layout" : `Layout ${row.name} on ${size.name}${standing}`;
  byId("label").textContent = row.label;
  if (row.mark) add(warnings, "p", warningOf(row), { class: row.mark === "tight" ? "note" : "note grave" });
  if (row.miss) add(warnings, "p", missOf(row), { class: "note grave" });
  for (const [name, value, range] of factsOf(row).filter(([, , range]) => range !== null)) {
    const fact = add(facts, "div");
    add(fact, "dt", name);
    add(add(fact, "dd", value), "small", range);
  }
  byId("sure").textContent = howSure(row);
  drawFailures(row);
  for (const note of (row.runs && plan.commands[row.at]?.notes) || []) add(before, "li", plan.pool[note]);
}
