// The charts. A point is [last step, mean, first step], and over several runs also [..., lowest, highest].

const COLOURS = ["#3b74d9", "#e07b22", "#2e9e6b", "#b45bc4", "#d1495b", "#1fa3b8", "#9a8a2a", "#7c8596", "#8c564b", "#e377c2", "#17406b", "#8fc31f", "#f2c200"];
const PLOT = { left: 54, right: 372, top: 18, bottom: 158 };
const colour = (n) => COLOURS[n % COLOURS.length];

function ticks(low, high, finest = 0) {
  const rough = (high - low || Math.abs(high) || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(finest, unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough));
  const first = Math.floor(low / gap + 1e-9);
  const count = Math.max(1, Math.ceil(high / gap - 1e-9) - first);
  return Array.from({ length: count + 1 }, (_, n) => (first + n) * gap);
}

function logTicks(low, high) {
  // Within a factor of ten, powers of ten would leave most of the chart empty. A level of 0 is raised.
  if (high < 10 * low) return ticks(low, high).map((level) => level || Number(low.toPrecision(1)) / 2);
  return ticks(Math.log10(low), Math.log10(high), 1).map((power) => 10 ** power);
}

// The levels to label, and a value's height. On a log axis, 0 has no finite height.
function verticalAxis(axis, values) {
  const high = Math.max(...values);
  const levels =
    axis === "log"
      ? logTicks(Math.min(...values.filter(Boolean)), high)
      : ticks(axis === "stacked" ? 0 : Math.min(...values), high);
  const scale = axis === "log" ? Math.log10 : Number;
  const [bottom, top] = [scale(levels[0]), scale(levels.at(-1))];
  return { levels, y: (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (scale(value) - bottom)) / (top - bottom) };
}

function stack(series) {
  const sums = series[0].points.map(() => 0);
  return series.map(({ points }) => points.map(([step, value], i) => [step, (sums[i] += value)]));
}

function drawStage({ stage, first, last }, x) {
  const [left, width] = [x(first - 1), x(last) - x(first - 1)];
  const name = width > 48 ? `stage ${stage}` : width > 12 ? String(stage) : "";
  return svg(
    "g",
    { class: "stage" },
    svg("rect", { x: left, width, y: 0, height: PLOT.bottom }),
    svg("text", { x: left + width / 2, y: 11, "text-anchor": "middle" }, name),
  );
}

function drawDots(places, radius) {
  return places.filter(([, y]) => isFinite(y)).map(([cx, cy]) => svg("circle", { cx, cy, r: radius }));
}

function drawCurve(places, n) {
  // The line breaks where a point has no height.
  const moves = places.map(([x, y], i) => (!isFinite(y) ? "" : isFinite(places[i - 1]?.[1]) ? `L${x},${y}` : `M${x},${y}h0`));
  const isSparse = places.length < 30;
  const line = svg("path", { class: "curve", d: moves.join(""), stroke: colour(n), "stroke-width": isSparse ? 2 : 1 });
  return svg("g", { fill: colour(n) }, line, ...(isSparse ? drawDots(places, 2.5) : []));
}

function drawArea(places, n) {
  const floor = [places.at(-1), places[0]].map(([x]) => [x, PLOT.bottom]);
  return svg("polygon", { points: [...places, ...floor].join(" "), fill: colour(n) });
}

function drawBand(points, x, y, n) {
  const edge = (end) => points.map((point) => [x(point[0]), y(point[end])]);
  return svg("polygon", { class: "band", points: [...edge(3), ...edge(4).reverse()].join(" "), fill: colour(n) });
}

// The index of the point that covers a step, or else is nearest to it.
function nearest(points, step) {
  const distances = points.map(([last, , first]) => Math.max(first - step, step - last, 0));
  return distances.indexOf(Math.min(...distances));
}

// Each series' chosen point, under a heading that says which steps it is from.
function drawLegend(series, chosen, stages) {
  const rows = new Map();
  series.forEach(({ label, split, points, colour: own }, n) => {
    const [last, value, first, low, high] = points[chosen[n]];
    const when = first < last ? `mean of steps ${first}–${last}` : split ? `step ${last}` : `mean of step ${last}`;
    const stage = stages.length > 1 ? `, stage ${stages.find((stage) => last <= stage.last)?.stage ?? stages.at(-1).stage}` : "";
    const heading = `${split ? `eval on ${split}` : "training"}, ${when}${stage}`;
    const swatch = html("i", "");
    swatch.style.background = colour(own ?? n);
    if (!rows.has(heading)) rows.set(heading, html("div", "", html("span", "quiet", heading)));
    rows.get(heading).append(html("span", "", swatch, `${label} `, html("b", "", short(value)), low < high ? ` (${short(low)} to ${short(high)})` : ""));
  });
  return rows.values();
}

function drawChart({ title, axis, series }, { stages, best, charts }) {
  const lines = axis === "stacked" ? stack(series) : series.map(({ points }) => points);
  const lastStep = Math.max(1, ...charts.flatMap((chart) => chart.series).map(({ points }) => points.at(-1)[0]));
  const x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * step) / lastStep;
  const { levels, y } = verticalAxis(axis, lines.flat().flatMap(([, value, , ...band]) => [value, ...band]));
  const colours = series.map((one, n) => one.colour ?? n);
  const places = lines.map((points) => points.map(([step, value]) => [x(step), y(value)]));
  const upright = (name, step) => svg("line", { class: name, x1: x(step), x2: x(step), y1: PLOT.top, y2: PLOT.bottom });

  const plot = svg("svg", { viewBox: "0 0 390 180", role: "img", "aria-label": title });
  if (stages.length > 1) plot.append(...stages.map((stage) => drawStage(stage, x)));
  for (const level of levels) {
    plot.append(svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(level), y2: y(level) }));
    plot.append(svg("text", { class: "level", x: PLOT.left - 6, y: y(level) + 4, "text-anchor": "end" }, short(level, 6)));
  }
  for (const step of ticks(0, lastStep, 1).filter((step) => step <= lastStep)) {
    plot.append(svg("text", { x: x(step), y: PLOT.bottom + 16, "text-anchor": "middle" }, String(step)));
  }
  lines.forEach((points, n) => points.some(([, , , low, high]) => low < high) && plot.append(drawBand(points, x, y, colours[n])));
  plot.append(...(axis === "stacked" ? places.map(drawArea).reverse() : places.map((own, n) => drawCurve(own, colours[n]))));
  if (best !== null) plot.append(upright("best", best));
  const pointer = plot.appendChild(svg("g", {}));

  const legend = html("figcaption", "");
  function showValuesAt(step) {
    const chosen = series.map(({ points }) => nearest(points, step));
    legend.replaceChildren(...drawLegend(series, chosen, stages));
    return chosen;
  }
  function follow({ clientX, clientY }) {
    const at = new DOMPoint(clientX, clientY).matrixTransform(plot.getScreenCTM().inverse()).x;
    const step = Math.round(lastStep * Math.min(1, Math.max(0, (at - PLOT.left) / (PLOT.right - PLOT.left))));
    const dots = showValuesAt(step).map((i, n) => svg("g", { fill: colour(colours[n]) }, ...drawDots([places[n][i]], 4)));
    pointer.replaceChildren(upright("cursor", step), ...dots);
  }
  plot.addEventListener("pointermove", follow);
  plot.addEventListener("pointerdown", follow);
  showValuesAt(lastStep);
  const isTwin = charts.filter((chart) => chart.title === title).length > 1;
  const heading = html("h3", "", title, ...(axis === "log" || isTwin ? [" ", html("span", "quiet", `${axis} scale`)] : []));
  return html("figure", "", heading, plot, legend);
}
