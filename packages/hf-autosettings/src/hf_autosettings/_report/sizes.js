// What goes with the first line: the job, the reasons, and the device types and counts side by side.
function drawAnswer() {
  const compact = (count, most) => count.toLocaleString("en", { notation: "compact", maximumSignificantDigits: most });
  byId("summary").textContent = [
    `${report.model.name}, ${compact(report.model.parameters, 3)} parameters.`,
    `${report.tokens ? `${compact(report.tokens, 6)} tokens, in steps` : "Steps"} of ${whole(report.global_batch)} sequences of ${whole(report.seq_len)}.`,
    report.tokens && report.has_failures && "Days and cost count failures, with saves to disk.",
  ].filter(Boolean).join(" ");
  for (const reason of report.reasons) add(byId("reasons"), "p", reason.replace(/(?<=\d) x /g, " \u00d7 "));
}

function drawSizes(pick) {
  const table = byId("sizes"), bests = report.sizes.map((each) => each.best).filter(Boolean);
  table.hidden = report.sizes.length === 1 && Boolean(report.sizes[0].plan);
  const range = (best, figure, show) => best.days_range.map((days) => show((figure * days) / best.days)).join(" to ");
  // A heading, a class, the figure and how to show it. One with a key has a range, and a bar up to its limit.
  const columns = [
    hasPrice() && ["Price a device-hour", "wide", (each) => each.price, String],
    ["Step, s", report.tokens ? "wide" : "", ({ best }) => best.step_time_s, (seconds) => digits(seconds, 4)],
    report.tokens && ["Days", "", ({ best }) => best.days, daysText, "days", report.deadline_days],
    hasPrice() && ["Cost", "", ({ best }) => best.cost, whole, "cost", report.max_cost],
  ].filter(Boolean);
  const headings = columns.map(([heading, , , show, , limit]) => (limit ? `${heading}, of ${show(limit)}` : heading));
  addRow(table, "Devices", headings, "th").forEach((cell, at) => (cell.className = columns[at][1]));
  for (const each of report.sizes) {
    const line = Object.assign(add(table, "tr"), { size: each }), name = add(line, "th", "", { scope: "row" });
    addRadio(name, "size", `Show ${each.name}`, () => pick(each)).disabled = !each.plan;
    name.append(` ${each.name}`);
    if (each.plan) line.onclick = onRowClick(() => pick(each));
    if (bests.length > 1) for (const title of each.titles) add(name, "span", title, { class: "mark" });
    if (!each.best) add(line, "td", each.why_none, { colspan: columns.length, class: "soft" });
    for (const [, kind, figure, show, key, limit] of each.best ? columns : []) {
      const cell = add(line, "td", show(figure(each)), { class: kind });
      if (!key) continue;
      cell.append(" ");
      add(cell, "small", range(each.best, figure(each), show));
      addBar(cell, [[figure(each), 0]], limit ?? Math.max(...bests.map((best) => best[key])));
    }
  }
}

function markSize() {
  for (const line of [...byId("sizes").children].slice(1)) {
    line.classList.toggle("chosen", line.size === size);
    line.querySelector("input").checked = line.size === size;
  }
}
