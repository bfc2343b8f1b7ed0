// The backends that were raced for a layer's model, with the one that `tune` advises.

const backendName = ({ name }) => (name === data.default_backend ? `${name} (the engine's default)` : name);
const chosenIn = (race) => race.backends.find((backend) => backend.chosen);

/** A few words for the overview on the latest race, or "" if there was none. */
function backendChoice({ races: [race] }) {
  if (!race) return "";
  const { name, gain } = chosenIn(race);
  if (name === data.default_backend) return "race kept the default";
  return `race chose ${name}${gain ? `, ${times(gain)}` : ""}`;
}

/** Says where the gains of tuning hold if the race chose another kernel, and is "" otherwise. */
function gainCaveat({ backend, decisions, races }, race = races[0]) {
  if (!race || race.chose_this_kernel || !decisions.length) return "";
  return `only on ${backend.replace(/^./, (letter) => letter.toUpperCase())}`;
}

function showBackends(layer, address) {
  const { races } = layer;
  const race = races.find((each) => each.title === address.get("race")) ?? races[0];
  const caveat = isKnown(layer.best) && gainCaveat(layer, race);
  say("gain-caveat", caveat ? `These gains hold ${caveat}. The backend race chose ${backendName(chosenIn(race))} instead.` : "");
  const list = byId("backend-race");
  byId("race-filter").hidden = races.length < 2;
  list.replaceChildren(...races.map((each) => new Option(each.title, each.title, false, each === race)));
  list.onchange = () => select({ race: list.value });

  const backends = (race?.backends ?? []).map((backend, i) => ({ ...backend, mark: lineMark(i) }));
  say("choice", race ? choiceText(race) : "");
  showTable("standings", "Backends", standingColumns(), backends, { isMarked: (backend) => backend.chosen });
  showPlot("backends", {
    title: "Latency by backend",
    series: backends.map((each) => ({
      name: backendName(each) + (each.chosen ? ", chosen" : ""), x: each.tokens, y: each.ms, mark: each.mark,
    })),
    xAxis: tokenAxis(),
    yAxis: latencyAxis(),
    otherwise: "No backend race is on record. Run “moe-autotune tune --moe-backend best” to compare the backends.",
  });
}

function choiceText(race) {
  const limit = race.requests ? ` up to ${race.requests}` : "";
  const basis = race.has_traffic
    ? "The gains are weighted by this workload's traffic."
    : `There is no traffic to go by, so every token count${limit} has the same weight.`;
  return `${race.title}. The choice is ${backendName(chosenIn(race))}. ${basis}`;
}

function standingColumns() {
  const verdict = ({ chosen, objection }) => (chosen ? "chosen" : objection ? `ruled out: ${objection}` : "slower than the choice");
  const signed = numberFormat({ maximumFractionDigits: 0, signDisplay: "exceptZero" });
  return [
    textColumn("Backend", "name", { cell: (backend) => [backendName(backend), smallPrint(backend.kernel)] }),
    textColumn("Kernel", "kernel", { csvOnly: true }),
    numberColumn("Gain over the default", "gain", times),
    numberColumn("Extra memory, MiB", "growth_mib", signed),
    { title: "Verdict", value: verdict, cell: (backend) => (backend.chosen ? badge("✓ chosen") : verdict(backend)) },
  ];
}
