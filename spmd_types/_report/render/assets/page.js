// The sections of the page.

const MOST_PLACES = 2;
let chart = null;

const basis = (view) => el(view.hardware ? "span.pill.warning" : "span.pill", view.hardware ? "estimated" : "measured");
const period = (view) => (view.step ? `step ${view.step}` : "the whole run");
const bar = (part, whole, name) =>
  el("td.bar", styled(el("div"), { width: percent(part, whole), background: colour(name) }));
const meter = (parts) => el("div.meter", parts.filter(([, size]) => size > 0).map(([name, size], _, all) =>
  styled(el("div"), { flex: (100 * size) / sum(all.map((part) => part[1])), background: colour(name) })));

function header(view) {
  const counts = ["error", "warning", "hint"].map((severity) => {
    const count = report.diagnostics.filter((found) => found.severity === severity).length;
    return count > 0 && el(`span.pill.${severity}`, counted(count, severity));
  });
  const theme = el("button", "Light / dark");
  theme.id = "theme";
  theme.onclick = () => {
    const { dataset } = document.documentElement;
    const isDark = dataset.theme ? dataset.theme === "dark" : darkness.matches;
    dataset.theme = isDark ? "light" : "dark";
    chart?.draw();
  };
  const ranks = el("select", report.views.map((each) => el("option", each.label)));
  ranks.ariaLabel = "Ranks";
  ranks.selectedIndex = report.views.indexOf(view);
  ranks.onchange = () => {
    render(report.views[ranks.selectedIndex]);
    document.querySelector("select").focus();
  };
  const facts = view ? [
    counted(view.worldSize, "rank"),
    view.mesh.map(([axis, size]) => `${axis} ${number(size)}`).join(" × "),
    `showing ${period(view)} on ${view.label}`,
    view.ranksRecorded < view.worldSize && "the others were not recorded",
  ] : ["No rank left a recording."];
  return el("header",
    el("div.row", el("h1", view?.title ?? report.title), counts, standing(),
      el("span.grow"), report.views.length > 1 && ranks, theme),
    el("div.faint", facts.filter(Boolean).join("  ·  ")));
}

function tiles(view) {
  const tile = (title, figure, parts, ...note) =>
    el("div.tile", el("h3", title), el("div.row", figure), meter(parts), el("div.faint.small", note));
  const figure = (text) => el("span.figure", text);
  const { peak, totals, collectives, capacity } = view;
  const byPhase = (rows, amount) => report.phases.map((name, phase) =>
    [name, sum(rows.filter((row) => (row.phase ?? row[2]) === phase).map(amount))]);
  const total = (field) => sum(collectives.map((row) => row[field]));
  const fit = !capacity ? `tensors on ${view.device}`
    : peak.bytes > capacity ? el("span.over", `does not fit in ${bytes(capacity)}`)
    : `${percent(peak.bytes, capacity)} of ${bytes(capacity)}`;
  return el("div.tiles",
    tile("Peak memory per rank", figure(bytes(peak.bytes)), report.uses.map((use, at) => [use, peak.uses[at]]), fit),
    tile(view.step ? "Step time" : "Time", [figure(seconds(totals.seconds)), basis(view)],
      byPhase(view.timeline.phases, (span) => span[1]),
      `${seconds(totals.computeSeconds)} in kernels · ${flops(totals.flops)}`),
    tile("Communication per rank", figure(bytes(total("bytes"))), byPhase(collectives, (row) => row.bytes),
      `${counted(total("count"), "collective")} · ${seconds(total("seconds"))}`),
    tile("Operations checked", figure(number(report.opsChecked)),
      [["good", report.opsChecked], ["warning", opsUnverified(view)]],
      link("unverified", `${number(opsUnverified(view))} unverified`)));
}

function timeline(view) {
  chart = new Chart(view);
  const { omitted, phases } = view.timeline;
  const seen = report.phases.filter((_, phase) => phases.some((span) => span[2] === phase));
  const used = report.uses.filter((_, use) => view.memory.some((row) => row[use + 1]));
  return section("timeline", "Timeline and memory",
    [basis(view), remark("Drag to zoom. Point for types and source; click to keep them. Keys: arrows, + and −."), el("span.grow"), chart.reset],
    chart.canvas, chart.details.tooltip, chart.details.pinned,
    el("p.row.small",
      el("span.row.grow", remark("Phases"), seen.map(swatch)),
      el("span.row", remark("Memory"), used.map(swatch))),
    omitted > 0 && el("p.faint.small", `The ${number(omitted)} shortest events are only in trace.json.`));
}

function collectives(view) {
  const most = largest(view.collectives.map((row) => row.seconds));
  const amounts = (rows) => [[number, "count"], [bytes, "bytes"], [seconds, "seconds"]].map(
    ([shown, field]) => el("td.right", shown(sum(rows.map((row) => row[field])))));
  const rows = view.axes.map(([axis, size]) => {
    const own = view.collectives.filter((row) => row.axis === axis);
    const inPhase = (name, phase) => {
      const parts = own.filter((row) => row.phase === phase), isAlone = parts.length === 1;
      return [
        parts.length > 1 && el("tr.subtotal", el("td"), el("td", swatch(name)), el("td.faint", "all"), amounts(parts), el("td"), el("td")),
        parts.map(({ places, ...row }) => el("tr",
          el("td"), el("td", isAlone && swatch(name)), el("td.mono", row.kind), amounts([row]), bar(row.seconds, most, name),
          el("td.mono.faint", places.slice(0, MOST_PLACES).join(", "),
            places.length > MOST_PLACES && ` and ${places.length - MOST_PLACES} more`))),
      ];
    };
    return own.length > 0 && [
      el("tr.total", el("td.nowrap", axis, " ", remark(counted(size, "rank"))), el("td"), el("td"), amounts(own), el("td"), el("td")),
      report.phases.map(inPhase),
    ];
  });
  const time = view.hardware ? "Estimated time>" : "Time>";
  return section("collectives", "Collectives", remark(`On one rank, in ${period(view)}. Bytes are those of the whole buffer.`),
    view.collectives.length ? table(["Axis", "Phase", "Collective", "Count>", "Bytes>", time, "", "Called from"], rows) : remark("There were none."));
}

function atPeak({ peak }) {
  const when = peak.step ? `Step ${peak.step}, ${report.phases[peak.phase]}` : "During setup";
  const amounts = (size, use) =>
    [el("td.right", bytes(size)), el("td.right.faint", percent(size, peak.bytes)), bar(size, largest(peak.uses), report.uses[use])];
  const uses = peak.uses.map((size, use) => [size, use]).filter(([size]) => size).sort((a, b) => b[0] - a[0]);
  return section("peak", "Memory at the peak", remark(`${when}: ${bytes(peak.bytes)} of tensors.`),
    el("div.columns",
      table(["Use", "Bytes>", "", ""], uses.map(([size, use]) => el("tr", el("td", swatch(report.uses[use])), amounts(size, use)))),
      table(["Allocated at", "Use", "Bytes>", "", ""], peak.sites.map(([place, use, size]) =>
        el("tr", el("td.mono", place || "before recording"), el("td.faint.nowrap", report.uses[use]), amounts(size, use))))));
}

const opsUnverified = (view) => (view ? sum(view.unverifiedOps.map((line) => line.count)) : report.opsUnverified);

function unverified(view) {
  const place = (region) => el("td.mono.place", region.place || "unknown");
  const text = (region) => el("td.mono.faint", region.lines[0]?.[1].trim());
  const times = (count) => el("td.right", number(count));
  const lines = (view?.unverifiedOps ?? []).map((line) => el("tr", place(line), text(line), times(line.count)));
  const regions = report.unverified.map((region) =>
    el("tr", place(region), el("td", withCode(region.reason)), text(region), times(region.count)));
  const count = opsUnverified(view);
  const summary = count ? `${counted(count, "operation")} had an operand whose type is missing or guessed.`
    : !report.opsChecked ? "No operation was checked."
    : !regions.length && "Every operation that was seen had its types.";
  return section("unverified", "Unverified", summary && remark(summary),
    lines.length > 0 && withId("unverified-ops", table(["Place", "Source", "Operations>"],
      [lines, el("tr.total", el("td", "Total"), el("td"), times(count))])),
    regions.length > 0 && [el("h3", "Where types or values could not be followed"),
      table(["Place", "Reason", "Source", "Times>"], regions)]);
}

function method(view) {
  const cut = view.isCut && el("p.faint", `Recording stopped at its limit, after ${counted(view.steps, "step")}.`);
  if (!view.hardware) {
    return section("method", "How times are measured", basis(view), el("p.faint",
      "Each kernel is timed as it runs. The gaps between kernels are Python, the checker and the audit, " +
      "so a step takes longer here than it does unchecked. A collective includes the wait for other ranks."), cut);
  }
  const rows = view.hardware.map((figure) => el("tr",
    el("td.mono", figure.name), el("td.right", `${number(figure.value)} ${figure.unit}`), el("td.faint", figure.meaning)));
  const half = Math.ceil(rows.length / 2);
  return section("method", "How times are estimated", [basis(view), remark("Change a figure with ", el("code", "--hardware NAME=X"))],
    el("div.columns", [rows.slice(0, half), rows.slice(half)].map((part) => table(["Figure", "Value>", ""], part))),
    el("p.faint", "A kernel takes as long as its FLOPs or its memory traffic need, whichever is longer. A collective runs on a ring, " +
      "at the speed of its slowest link. Nothing overlaps, nothing is fused, and no rank waits for another."), cut);
}

function render(view) {
  document.title = `${report.title} · spmd-types`;
  const files = ["trace.json", "memory.pickle"].map((name) => Object.assign(el("a", name), { href: name, download: name }));
  document.querySelector("main")?.remove();
  const lead = [verdict(view), findings(view)];
  const parts = [
    narrow.matches ? lead.reverse() : lead,
    view && [tiles(view), timeline(view), collectives(view), modules(view), atPeak(view)], unverified(view), view && method(view),
  ].flat().filter(Boolean);
  const contents = parts.filter((part) => part.id).map((part) => link(part.id, part.querySelector("h2").textContent));
  document.body.append(el("main", header(view), Object.assign(el("nav.small", contents), { ariaLabel: "Sections" }), parts,
    el("footer.faint.small", `spmd-types ${report.version}. Open `, files[0], " in Perfetto, and ", files[1], " in PyTorch's memory visualiser.")));
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.onchange = () => chart?.draw();
// On a phone, the table would push the finding off the first screen.
const narrow = matchMedia("(max-width: 640px)");
narrow.onchange = () => {
  const [table, found] = ["verdict", "findings"].map((id) => document.getElementById(id));
  if (found) (narrow.matches ? found : table).after(narrow.matches ? table : found);
};
render(report.views[0]);
document.getElementById(location.hash.slice(1))?.scrollIntoView();
