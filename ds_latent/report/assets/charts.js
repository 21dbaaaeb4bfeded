"use strict";

const COLOURS = ["#3b74d9", "#e07b22", "#2e9e6b", "#b45bc4", "#d1495b", "#1fa3b8", "#9a8a2a", "#7c8596"];
const PLOT = { left: 50, right: 372, top: 10, bottom: 150 };

// Strings among the children become text nodes, so no content is ever parsed as markup.
function html(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function short(number) {
  const isTiny = number !== 0 && Math.abs(number) < 1e-3;
  return isTiny ? number.toExponential(1) : String(Number(number.toPrecision(3)));
}

function ticks(low, high, finest = 0) {
  const rough = (high - low || Math.abs(high) || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(finest, unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough));
  const first = Math.floor(low / gap + 1e-9);
  const count = Math.max(1, Math.ceil(high / gap - 1e-9) - first);
  return Array.from({ length: count + 1 }, (_, n) => (first + n) * gap);
}

function stack(series) {
  const sums = series[0].points.map(() => 0);
  return series.map(({ points }) => points.map(([step, value], i) => [step, (sums[i] += value)]));
}

function drawChart({ title, series, stacked }) {
  const lines = stacked ? stack(series) : series.map(({ points }) => points);
  const values = lines.flat().map(([, value]) => value);
  const lastStep = Math.max(1, ...lines.map((points) => points.at(-1)[0]));
  const levels = ticks(stacked ? 0 : Math.min(...values), Math.max(...values));
  const x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * step) / lastStep;
  const y = (value) =>
    PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const colour = (n) => COLOURS[n % COLOURS.length];

  const plot = svg("svg", { viewBox: "0 0 390 172", role: "img", "aria-label": title });
  for (const level of levels) {
    plot.append(svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(level), y2: y(level) }));
    plot.append(svg("text", { x: PLOT.left - 6, y: y(level) + 4, "text-anchor": "end" }, short(level)));
  }
  for (const step of ticks(0, lastStep, 1).filter((step) => step <= lastStep)) {
    plot.append(svg("text", { x: x(step), y: PLOT.bottom + 16, "text-anchor": "middle" }, String(step)));
  }
  const shapes = lines.map((points, n) => {
    const path = points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ");
    if (stacked) {
      const floor = `${x(points.at(-1)[0])},${y(0)} ${x(points[0][0])},${y(0)}`;
      return svg("polygon", { points: `${path} ${floor}`, fill: colour(n) });
    }
    const isSparse = points.length < 30;
    const line = svg("polyline", { points: path, fill: "none", stroke: colour(n), "stroke-width": isSparse ? 2 : 1 });
    const dots = isSparse ? points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5 })) : [];
    return svg("g", { fill: colour(n) }, line, ...dots);
  });
  const cursor = svg("line", { class: "cursor", y1: PLOT.top, y2: PLOT.bottom, visibility: "hidden" });
  plot.append(...(stacked ? shapes.reverse() : shapes), cursor);

  const legend = html("figcaption", "");
  function showValuesAt(step) {
    const entries = series.map(({ label, points }, n) => {
      const nearest = points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
      const swatch = html("i", "");
      swatch.style.background = colour(n);
      return html("span", "", swatch, `${label} `, html("b", "", short(nearest[1])));
    });
    legend.replaceChildren(html("span", "quiet", `step ${step}`), ...entries);
  }
  plot.addEventListener("pointermove", ({ clientX, clientY }) => {
    const at = new DOMPoint(clientX, clientY).matrixTransform(plot.getScreenCTM().inverse()).x;
    const step = Math.round(lastStep * Math.min(1, Math.max(0, (at - PLOT.left) / (PLOT.right - PLOT.left))));
    for (const [name, value] of [["x1", x(step)], ["x2", x(step)], ["visibility", "visible"]]) {
      cursor.setAttribute(name, value);
    }
    showValuesAt(step);
  });
  showValuesAt(lastStep);
  return html("figure", "", html("h3", "", title), plot, legend);
}
