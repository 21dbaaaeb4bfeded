const run = JSON.parse(byId("content").textContent);

document.title = byId("title").textContent = run.title;
byId("facts").append(
  ...Object.entries(run.facts).map(([name, value]) => html("div", "", html("b", "", value), html("span", "quiet", name))),
);
byId("warnings").append(...run.warnings.map((warning) => html("p", "", warning)));
byId("key").append(
  "Training values are means over a step's batch, and in a long run over several steps.",
  run.stages.length > 1 ? " Bands are curriculum stages." : "",
  run.tables.length ? " A band goes from the lowest to the highest of the runs that differ only in their seed." : "",
  run.best === null ? "" : " The dashed line is the best step.",
);
byId("charts").append(...run.charts.map((chart) => drawChart(chart, run)));
for (const [heading, ...rows] of run.tables) {
  const row = (tag, cells) => html("tr", "", ...cells.map((cell) => html(tag, "", cell)));
  byId("tables").append(html("table", "", row("th", heading), ...rows.map((cells) => row("td", cells))));
}
byId("config").textContent = run.config;
byId("config").parentElement.hidden = !run.config;
if (run.steps.length) startBrowser(run);
