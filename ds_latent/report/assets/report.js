
const GROUPS_AT_ONCE = 16;
const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("content").textContent);
const verdictOf = ({ accuracy }) => (accuracy === null ? "" : accuracy ? "right" : "wrong");

function drawThought({ text, used, false: isFalse }) {
  const chip = html("span", `thought ${used ? "used" : ""} ${isFalse ? "false" : ""}`, text || " ");
  chip.title = (used ? "result used" : "not used") + (isFalse ? ", false equation" : "");
  return chip;
}

function drawRollout(rollout) {
  const undecoded = html("span", "quiet", rollout.n_latents ? `${rollout.n_latents} latents, not decoded` : "none");
  const parts = Object.entries(rollout.parts).map(([name, value]) => `${name.replaceAll("_", " ")} ${short(value)}`);
  const mark = { right: "✓ ", wrong: "✗ ", "": "" }[verdictOf(rollout)];
  return html(
    "tr",
    "rollout",
    html("td", "", ...(rollout.thoughts.length ? rollout.thoughts.map(drawThought) : [undecoded])),
    html("td", `output ${verdictOf(rollout)}`, mark + rollout.output),
    html("td", "", short(rollout.score)),
    html("td", "", short(rollout.advantage)),
    html("td", "quiet", parts.join(" · ")),
  );
}

function drawGroup({ step, place, question, gold, rollouts }) {
  const headings = ["Thoughts", "Output", "Reward", "Advantage", "Parts, before weights"];
  return html(
    "div",
    "group",
    html("h3", "", question),
    html("div", "quiet", `step ${step} · group ${place}` + (gold === null ? "" : ` · gold answer: ${gold}`)),
    html("table", "", html("tr", "", ...headings.map((text) => html("th", "", text))), ...rollouts.map(drawRollout)),
  );
}

function matchingGroups() {
  const [wantedStep, wantedGroup, verdict, text] = ["step", "group", "verdict", "search"].map((id) =>
    byId(id).value.toLowerCase(),
  );
  const matches = (question, rollout) =>
    (!verdict || verdictOf(rollout) === verdict) &&
    [question, rollout.output, ...rollout.thoughts.map((thought) => thought.text)].some((field) =>
      field.toLowerCase().includes(text),
    );
  return run.steps
    .filter(({ step }) => !wantedStep || String(step) === wantedStep)
    .flatMap(({ step, groups }) => groups.map((group, place) => ({ ...group, step, place })))
    .filter(({ place }) => !wantedGroup || String(place) === wantedGroup)
    .map((group) => ({ ...group, rollouts: group.rollouts.filter((r) => matches(group.question, r)) }))
    .filter(({ rollouts }) => rollouts.length);
}

function appendGroups(groups) {
  byId("groups").append(...groups.slice(0, GROUPS_AT_ONCE).map(drawGroup));
  if (groups.length <= GROUPS_AT_ONCE) return;
  const more = html("button", "", `Show more (${groups.length - GROUPS_AT_ONCE} groups left)`);
  more.addEventListener("click", () => {
    more.remove();
    appendGroups(groups.slice(GROUPS_AT_ONCE));
  });
  byId("groups").append(more);
}

function showRollouts() {
  const groups = matchingGroups();
  const total = groups.reduce((sum, { rollouts }) => sum + rollouts.length, 0);
  byId("count").textContent = `rollouts: ${total} · groups: ${groups.length}`;
  byId("groups").replaceChildren();
  appendGroups(groups);
}

document.title = byId("title").textContent = run.title;
byId("facts").append(
  ...Object.entries(run.facts).map(([name, value]) => html("div", "", html("b", "", value), html("span", "quiet", name))),
);
byId("warnings").append(...run.warnings.map((warning) => html("p", "", warning)));
byId("charts").append(...run.charts.map(drawChart));
byId("config").textContent = run.config;
if (run.steps.length) {
  byId("browser").hidden = false;
  byId("step").append(new Option("all of these", ""), ...run.steps.map(({ step }) => new Option(step)));
  byId("step").selectedIndex = run.steps.length;
  byId("group").append(new Option("all", ""), ...run.steps[0].groups.map((_, place) => new Option(place)));
  byId("filters").addEventListener("input", showRollouts);
  showRollouts();
}
