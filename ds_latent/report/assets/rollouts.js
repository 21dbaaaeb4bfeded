// The rollout browser. The address holds its filters, and both they and the rows are drawn from it.

const GROUPS_AT_ONCE = 16;
const verdictOf = ({ accuracy }) => (accuracy === null ? "" : accuracy ? "right" : "wrong");

function drawThought({ text, used, false: isFalse }) {
  const chip = html("span", `thought ${used ? "used" : ""} ${isFalse ? "false" : ""}`, text || " ");
  chip.title = (used ? "result used" : "not used") + (isFalse ? ", false equation" : "");
  return chip;
}

function drawRollout(rollout) {
  const undecoded = html("span", "quiet", rollout.n_latents ? `${rollout.n_latents} latents, not decoded` : "none");
  const parts = Object.entries(rollout.parts).map(([name, value]) => `${name.replaceAll("_", " ")}\u00a0${short(value, 3)}`);
  const mark = { right: "✓ ", wrong: "✗ ", "": "" }[verdictOf(rollout)];
  return html(
    "tr",
    "rollout",
    html("td", "", ...(rollout.thoughts.length ? rollout.thoughts.map(drawThought) : [undecoded])),
    html("td", `output ${verdictOf(rollout)}`, mark + rollout.output),
    html("td", "reward", rollout.score === null ? "none" : short(rollout.score)),
    html("td", "advantage", short(rollout.advantage, 3)),
    html("td", "quiet", parts.join(" · ")),
  );
}

function drawGroup({ step, place, question, gold, rollouts, size }) {
  const headings = ["Thoughts", "Output", "Reward", "Advantage", "Parts, before weights"];
  const link = html("a", "", rollouts.length < size ? `all ${size} rollouts of this group` : "link");
  link.href = `#${new URLSearchParams({ step, group: place })}`;
  link.addEventListener("click", () => requestAnimationFrame(() => byId("browser").scrollIntoView()));
  const about = [`step ${step}`, `group ${place}`, ...(gold === null ? [] : [`gold answer: ${gold}`])];
  return html(
    "div",
    "group",
    html("h3", "", question),
    html("div", "quiet", `${about.join(" · ")} · `, link),
    html("table", "", html("tr", "", ...headings.map((text) => html("th", "", text))), ...rollouts.map(drawRollout)),
  );
}

function matchingGroups(steps, wanted) {
  const matches = (question, rollout) =>
    (!wanted.verdict || verdictOf(rollout) === wanted.verdict) &&
    [question, rollout.output, ...rollout.thoughts.map((thought) => thought.text)].some((field) =>
      field.toLowerCase().includes(wanted.search.toLowerCase()),
    );
  return steps
    .filter(({ step }) => !wanted.step || String(step) === wanted.step)
    .flatMap(({ step, groups }) => groups.map((group, place) => ({ ...group, step, place, size: group.rollouts.length })))
    .filter(({ place }) => !wanted.group || String(place) === wanted.group)
    .map((group) => ({ ...group, rollouts: group.rollouts.filter((r) => matches(group.question, r)) }))
    .filter(({ rollouts }) => rollouts.length);
}

function setFilter(field, value) {
  // A link may come from an earlier report of the run, which held other steps.
  if (field.options && ![...field.options].some((option) => option.value === value)) {
    field.append(new Option(`${value} (not in this report)`, value));
  }
  if (field.value !== value) field.value = value;
}

function showRollouts(steps) {
  const address = new URLSearchParams(location.hash.slice(1));
  const wanted = { step: String(steps.at(-1).step), group: "", verdict: "", search: "", ...Object.fromEntries(address) };
  for (const field of byId("filters").elements) setFilter(field, wanted[field.name]);

  const groups = matchingGroups(steps, wanted);
  const total = groups.reduce((sum, { rollouts }) => sum + rollouts.length, 0);
  const shown = history.state?.shown ?? GROUPS_AT_ONCE;
  byId("count").textContent = `rollouts: ${total} · groups: ${groups.length}`;
  byId("groups").replaceChildren(...groups.slice(0, shown).map(drawGroup));
  if (groups.length <= shown) return;
  const more = html("button", "", `Show more (${groups.length - shown} groups left)`);
  more.addEventListener("click", () => {
    history.replaceState({ shown: shown + GROUPS_AT_ONCE }, "");
    showRollouts(steps);
  });
  byId("groups").append(more);
}

function startBrowser({ steps, savedSteps }) {
  byId("browser").hidden = false;
  byId("held").append(`This report holds the rollouts of ${steps.length} of ${savedSteps} steps.`);
  if (steps.length < savedSteps) {
    byId("held").append(" For others: ", html("code", "", "ds-latent report RUN --steps STEP…"));
  }
  const places = Math.max(...steps.map(({ groups }) => groups.length));
  byId("step").append(new Option(`all ${steps.length}`, ""), ...steps.map(({ step }) => new Option(step)));
  byId("group").append(new Option("all", ""), ...Array.from({ length: places }, (_, place) => new Option(place)));
  byId("filters").addEventListener("submit", (event) => event.preventDefault());
  byId("filters").addEventListener("input", ({ target }) => {
    const address = `#${new URLSearchParams(new FormData(byId("filters")))}`;
    // Back undoes a whole search, not each letter of it.
    const isTyping = target.name === "search";
    history[isTyping && history.state?.isTyping ? "replaceState" : "pushState"]({ isTyping }, "", address);
    showRollouts(steps);
  });
  addEventListener("popstate", () => showRollouts(steps));
  showRollouts(steps);
}
