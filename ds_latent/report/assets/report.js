const run = JSON.parse(byId("content").textContent);

document.title = byId("title").textContent = run.title;
byId("facts").append(
  ...Object.entries(run.facts).map(([name, value]) => html("div", "", html("b", "", value), html("span", "quiet", name))),
);
byId("warnings").append(...run.warnings.map((warning) => html("p", "", warning)));
byId("key").append(
  "Training values are means over a step's batch, and in a long run over several steps.",
  run.stages.length > 1 ? " Bands are curriculum stages." : "",
  run.best === null ? "" : " The dashed line is the best step.",
);
byId("charts").append(...run.charts.map((chart) => drawChart(chart, run)));
byId("config").textContent = run.config;
if (run.steps.length) startBrowser(run);
