// Two layouts side by side, on one scale.
function addBar(parent, parts, scale) {
  const bar = add(parent, "div", "", { class: "bar" });
  for (const [size, colour] of parts) add(bar, "i", "", { class: `c${colour}` }).style.width = `${(100 * size) / scale}%`;
  return bar;
}

function addKeys(parent, names) {
  const line = add(parent, "p");
  for (const [name, colour] of names) add(line, "span", name, { class: `key c${colour}` });
}

function drawDifferences(pair) {
  const table = emptied("differences");
  addRow(table, "Layout", pair.map((row) => row.name), "th");
  for (const dimension of plan.dimensions) {
    const texts = pair.map((row) => row.value(dimension).text);
    if (new Set(texts).size > 1) addRow(table, dimension.name, texts);
  }
  const layers = pair.map((row) => runsOf(stagesOf(row)[0]));
  if (new Set(layers).size > 1) addRow(table, "Layers by stage", layers);
  const facts = pair.map(factsOf);
  facts[0].forEach(([name], at) => {
    addRow(table, at ? name : "Step", facts.map((each, side) => each[at][1] + (!at && pair[side].measured ? ", measured" : "")));
  });
}

function drawTime(pair) {
  const table = emptied("time");
  // The best layout's step, so that bars keep their scale from one choice to the next.
  const scale = Math.max(rows[0].causes.reduce((sum, seconds) => sum + seconds), ...pair.flatMap((row) => row.causes));
  addRow(table, "Cause", pair.map((row) => row.name), "th");
  plan.causes.forEach((cause, at) => {
    const times = pair.map((row) => row.causes[at]);
    if (Math.max(...times) < scale / 2000) return;
    addRow(table, cause, times.map((seconds) => (seconds > 0 ? digits(seconds) : "0")))
      .forEach((cell, side) => addBar(cell, [[times[side], side ? 3 : 0]], scale));
  });
}

function drawStages(box, row, scale) {
  const [layers, seconds, totals, ...kinds] = stagesOf(row);
  const fullest = totals.indexOf(Math.max(...totals));
  add(box, "h3", `${row.name}: predicted memory by stage`);
  add(box, "p", `Stage ${fullest} is the fullest, with ${totals[fullest].toFixed(1)} GiB. The dashed line is the device's ${plan.memory_gib.toFixed(1)}.`, { class: "soft" });
  addKeys(box, plan.memory_kinds.map((kind, at) => [`${kind} ${kinds[at][fullest].toFixed(1)}`, at]));
  const table = add(add(box, "div", "", { class: "stages", tabindex: 0, role: "group", "aria-label": `Stages of ${row.name}` }), "table");
  addRow(table, "Stage", ["Layers", "ms", "GiB", "By kind"], "th");
  totals.forEach((total, stage) => {
    const cells = addRow(table, stage, [layers[stage], digits(seconds[stage] * 1000), total.toFixed(1) + (stage === fullest ? " fullest" : ""), ""]);
    cells[2].classList.toggle("fullest", stage === fullest);
    cells[3].title = plan.memory_kinds.map((kind, at) => `${kind} ${kinds[at][stage]}`).join(", ");
    const bar = addBar(cells[3], kinds.map((sizes, at) => [sizes[stage], at]), scale);
    add(bar, "b").style.left = `${(100 * plan.memory_gib) / scale}%`;
  });
}

function drawTimeline(box, row) {
  const { schedule, drawn, span, passes } = plan.timelines[row.timeline];
  const batches = plan.global_batch / (row.text("dp") * row.text("micro_batch"));
  const title = passes.length > 1 ? `the ${schedule} schedule` : "no pipeline";
  add(box, "h3", `${row.name}: ${title}`);
  add(box, "p", `${drawn} of a step's ${whole(batches)} micro-batches, drawn with equal stages. Time runs to the right, and gaps are idle.`, { class: "soft" });
  const paths = plan.directions.map(() => "");
  passes.forEach((stagePasses, stage) => {
    for (let at = 0, now = 0; at < stagePasses.length; at += 3) {
      const [direction, wait, length] = stagePasses.slice(at, at + 3);
      paths[direction] += `M${now + wait} ${stage}h${length - 0.3}v0.85h${0.3 - length}z`;
      now += wait + length;
    }
  });
  const colours = [1, 2, 0, 3];
  addKeys(box, plan.directions.map((name, at) => [name, colours[at]]).filter((_, at) => paths[at]));
  const svg = add(box, "svg", "", { viewBox: `0 0 ${span} ${passes.length}`, preserveAspectRatio: "none", role: "img", "aria-label": `Passes of each stage of ${row.name}` });
  svg.style.height = `${Math.min(passes.length * 1.4, 16)}rem`;
  paths.forEach((d, at) => d && add(svg, "path", "", { d, class: `pass c${colours[at]}` }));
}

function drawComparison(row, other) {
  const pair = [row, other].filter(Boolean);
  const boxes = ["ours", "theirs"].map(emptied);
  byId("comparison").hidden = !row;
  if (!row) return;
  drawDifferences(pair);
  drawTime(pair);
  const scale = Math.max(plan.memory_gib, ...pair.flatMap((each) => stagesOf(each)[2]));
  pair.forEach((each, side) => {
    drawStages(boxes[side], each, scale);
    drawTimeline(boxes[side], each);
  });
}
