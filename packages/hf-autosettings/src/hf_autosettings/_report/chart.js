// Step time against free memory. A view is a range of GiB, and one of the logarithm of seconds.
const MARGIN = { left: 56, right: 14, top: 14, bottom: 40 };
const APART_PX = 10; // Nearer points are left out, so that each one that is drawn can be hit.
const chart = { view: null, rows: [], marked: [], points: [] };
const placeOf = (row) => [row.free_gib, Math.log(row.step_s)];

function viewOf(shown) {
  return [0, 1].map((axis) => {
    const [low, high] = extent(shown.map((row) => placeOf(row)[axis]));
    const pad = Math.max((high - low) * 0.04, [0.05, 0.001][axis]);
    return [low - pad, high + pad];
  });
}

// Layouts that take twice the time are no alternative, and would squeeze the rest.
function firstView() {
  const [fastest] = extent(chart.rows.map((row) => row.step_s));
  return viewOf(chart.rows.filter((row) => row.step_s <= 2 * fastest || row === chart.marked[0]));
}

function ticks(low, high) {
  const rough = (high - low) / 6, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, at) => Number(((first + at) * step).toPrecision(8)));
}

function timeTicks(low, high) {
  if (high / low < 8) return ticks(low, high);
  const powers = Array.from({ length: 16 }, (_, at) => 10 ** (at - 6));
  return powers.flatMap((power) => [1, 3].map((each) => Number((each * power).toPrecision(1)))).filter((each) => low <= each && each <= high);
}

function frame() {
  const { width, height } = byId("space").getBoundingClientRect();
  return [[MARGIN.left, width - MARGIN.right], [height - MARGIN.bottom, MARGIN.top]];
}

const mapped = (value, [from, to], [start, end]) => start + ((value - from) / (to - from)) * (end - start);
const isInView = (row) => placeOf(row).every((value, axis) => chart.view[axis][0] <= value && value <= chart.view[axis][1]);

function drawChart() {
  const svg = emptied("space"), pixels = frame(), [[left, right], [bottom, top]] = pixels;
  chart.points = [];
  byId("tip").hidden = true;
  byId("drawn").textContent = "";
  if (!chart.rows.length) return;
  chart.view ??= firstView();
  const pixel = (value, axis) => mapped(value, chart.view[axis], pixels[axis]);
  for (const gib of ticks(...chart.view[0])) {
    add(svg, "line", "", { x1: pixel(gib, 0), x2: pixel(gib, 0), y1: top, y2: bottom });
    add(svg, "text", gib, { x: pixel(gib, 0), y: bottom + 16, "text-anchor": "middle" });
  }
  for (const seconds of timeTicks(...chart.view[1].map(Math.exp))) {
    const y = pixel(Math.log(seconds), 1);
    add(svg, "line", "", { x1: left, x2: right, y1: y, y2: y });
    add(svg, "text", `${seconds} s`, { x: left - 6, y: y + 4, "text-anchor": "end" });
  }
  add(svg, "text", "free GiB (lower right is better)", { x: (left + right) / 2, y: bottom + 33, "text-anchor": "middle" });

  const inView = chart.rows.filter(isInView);
  for (const row of [...chart.marked.filter((each) => inView.includes(each)), ...inView]) {
    const [x, y] = placeOf(row).map(pixel);
    if (!chart.points.some((point) => Math.abs(point.x - x) < APART_PX && Math.abs(point.y - y) < APART_PX)) chart.points.push({ row, x, y });
  }
  for (const { row, x, y } of chart.points) {
    const colour = row.isYours ? 5 : !row.runs ? 4 : row.miss ? 7 : row.measured ? 2 : row.mark ? 3 : 0;
    add(svg, "circle", "", { cx: x, cy: y, r: 4.5, class: `c${colour}${row === chart.marked[0] ? " chosen" : ""}`, "data-number": row.number });
  }
  for (const { row, x, y } of chart.points.filter((point) => chart.marked.includes(point.row))) {
    add(svg, "text", row.name, { x, y: y - 9, class: "name", "text-anchor": "middle" });
  }
  const [outside, covered] = [chart.rows.length - inView.length, inView.length - chart.points.length];
  byId("drawn").textContent = `Click a point, or drag to zoom. Orange is tight, red may not run`
    + `${report.deadline_days || report.max_cost ? ", grey misses a limit" : ""}${plan.trials ? ", green is measured" : ""}.`
    + (outside ? ` Out of view: ${whole(outside)}.` : "") + (covered ? ` Behind others: ${whole(covered)}.` : "");
}

function zoom(by) {
  if (!chart.rows.length) return;
  const [chosen] = chart.marked;
  chart.view = chart.view.map(([low, high], axis) => {
    const centre = chosen && isInView(chosen) ? placeOf(chosen)[axis] : (low + high) / 2;
    const scale = Math.min(Math.max(by, 1e-3 / (high - low)), [1e5, 20][axis] / (high - low));
    return [low, high].map((end) => centre + (end - centre) * scale);
  });
  drawChart();
}

function watchChart(choose) {
  const svg = byId("space"), tip = byId("tip");
  let from = null, box = null;
  const at = (event) => {
    const { left, top } = svg.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  };
  const nearest = ([x, y]) => chart.points
    .map((point) => [Math.hypot(point.x - x, point.y - y), point.row])
    .filter(([distance]) => distance < 20).sort((a, b) => a[0] - b[0])[0]?.[1];
  const isDrag = (to) => from && to.every((value, axis) => Math.abs(value - from[axis]) > 8);

  svg.onpointerdown = (event) => {
    from = event.button ? null : at(event);
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointermove = (event) => {
    const to = at(event), row = !from && nearest(to);
    box?.remove();
    if (isDrag(to)) {
      const [[x, right], [y, bottom]] = [0, 1].map((axis) => extent([from[axis], to[axis]]));
      box = add(svg, "rect", "", { x, y, width: right - x, height: bottom - y });
    }
    tip.hidden = !row;
    if (!row) return;
    tip.textContent = `${row.name}: ${digits(row.step_s, 4)} s, ${row.free_gib.toFixed(1)} GiB free\n${row.label}`;
    const isLeft = to[0] < svg.clientWidth / 2;
    tip.style.inset = `auto ${isLeft ? "auto" : `${svg.clientWidth - to[0] + 12}px`} ${svg.clientHeight - to[1] + 12}px ${isLeft ? `${to[0] + 12}px` : "auto"}`;
  };
  svg.onpointerup = (event) => {
    const to = at(event), pixels = frame();
    if (isDrag(to) && chart.view) {
      chart.view = chart.view.map((range, axis) => extent([from, to].map((end) => mapped(end[axis], pixels[axis], range))));
      zoom(1);
    } else if (from && nearest(to)) choose(nearest(to));
    from = null;
  };
  svg.onpointercancel = svg.onpointerleave = () => {
    box?.remove();
    from = null;
    tip.hidden = true;
  };
  byId("zoom-in").onclick = () => zoom(0.5);
  byId("zoom-out").onclick = () => zoom(2);
  byId("zoom-all").onclick = () => {
    chart.view = viewOf(chart.rows);
    drawChart();
  };
  new ResizeObserver(drawChart).observe(svg);
}
