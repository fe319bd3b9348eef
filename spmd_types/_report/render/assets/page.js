// The sections of the page.

const MOST_PLACES = 2;
let chart = null;

function section(id, title, remarks, ...body) {
  return Object.assign(el("section", el("div.row", el("h2", title), remarks), body), { id });
}

// A heading that ends in ">" is for a column of numbers.
function table(headings, rows) {
  const cells = headings.map((text) => el(text.endsWith(">") ? "th.right" : "th", text.replace(/>$/, "")));
  return el("div.scroll", el("table", el("thead", el("tr", cells)), el("tbody", rows)));
}

const remark = (...text) => el("span.faint.small", text);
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
  ranks.onchange = () => render(report.views[ranks.selectedIndex]);
  const facts = view ? [
    counted(view.worldSize, "rank"),
    view.mesh.map(([axis, size]) => `${axis} ${number(size)}`).join(" × "),
    `showing ${period(view)} on ${view.label}`,
    view.ranksRecorded < view.worldSize && "the others were not recorded",
  ] : ["No rank left a recording."];
  return el("header",
    el("div.row", el("h1", view?.title ?? report.title), counts,
      report.failed ? el("span.pill.error", "the run failed") : !counts[0] && el("span.pill.good", "no type errors"),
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
      [["good", report.opsChecked], ["warning", report.opsUnverified]],
      `${number(report.opsUnverified)} unverified · ${counted(report.unverified.length, "place")} not followed`));
}

function source({ lines, line, columns: [from, to] }) {
  return el("pre.source", lines.map(([at, text]) => {
    const letters = [...text], cut = (...ends) => letters.slice(...ends).join("");
    const end = to ? to - 1 : letters.length;
    const parts = at === line && from ? [cut(0, from - 1), el("mark", cut(from - 1, end)), cut(end)] : text;
    return el(at === line ? "div.culprit" : "div", el("span.number", at), parts);
  }));
}

function findings() {
  const order = (found) => ["error", "warning", "hint"].indexOf(found.severity);
  const items = [...report.diagnostics].sort((a, b) => order(a) - order(b)).map((found) =>
    el(`div.finding.${found.severity}`,
      el("div.row", el("span.pill", `${found.severity} ${found.code}`), el("span.message", withCode(found.message))),
      el("div.mono.faint", found.place, found.count > 1 && ` · seen ${number(found.count)} times`),
      found.lines.length > 0 && source(found),
      found.notes.length > 0 && el("pre", found.notes.join("\n")),
      found.help && el("p", el("b", "Help: "), withCode(found.help))));
  const hidden = report.suppressed > 0 && remark(`${number(report.suppressed)} suppressed`);
  return (items.length > 0 || hidden) && section("findings", "Findings", hidden, items);
}

function timeline(view) {
  chart = new Chart(view);
  const { omitted, phases } = view.timeline;
  const seen = report.phases.filter((_, phase) => phases.some((span) => span[2] === phase));
  const used = report.uses.filter((_, use) => view.memory.some((row) => row[use + 1]));
  return section("timeline", "Timeline and memory",
    [basis(view), remark("Drag to zoom. Point at anything for its types and its source."), el("span.grow"), chart.reset],
    chart.canvas, chart.tooltip,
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
    return own.length > 0 && [
      el("tr.total", el("td.nowrap", axis, " ", remark(counted(size, "rank"))), el("td"), el("td"), amounts(own), el("td"), el("td")),
      own.map(({ places, ...row }) => el("tr",
        el("td"), el("td", swatch(report.phases[row.phase])), el("td.mono", row.kind), amounts([row]),
        bar(row.seconds, most, report.phases[row.phase]),
        el("td.mono.faint", places.slice(0, MOST_PLACES).join(", "),
          places.length > MOST_PLACES && ` and ${places.length - MOST_PLACES} more`))),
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

function types([, axes, why]) {
  const chips = axes.map(([axis, kind]) => el(`span.type.type-${kind[0]}`, `${axis}: ${kind}`));
  return [chips, why && el("span.type", why)];
}

const value = (name, tensor) => el("div.value", name && remark(name, " "), el("code", tensor[0]), types(tensor));

function parameterRow(parameter, indent) {
  const { afterBackward, atStep } = parameter;
  const gradients = [afterBackward, atStep].filter(Boolean);
  const isReduced = gradients.length === 2 && String(afterBackward) !== String(atStep);
  return el(parameter.isSuspect ? "tr.parameter.suspect" : "tr.parameter",
    styled(el("td", el("span.mono", parameter.name), parameter.isSuspect && el("span.pill.error", "not summed")), indent),
    el("td", value("", parameter.value)),
    el("td", gradients.length > 0 &&
      el("div.value", remark("grad"), types(gradients[0]), isReduced && [remark(" →"), types(atStep)])),
    el("td.right.faint", bytes(parameter.bytes)), el("td"), el("td"));
}

// Rows are made when their module is opened. Returns those that are visible now.
function moduleRows(node, depth, isOpen) {
  const indent = (extra) => ({ paddingLeft: `${18 * depth + extra}px` });
  const toggle = el("button.toggle");
  const tensors = (named) => el("td", named.map(([name, tensor]) => value(named.length > 1 && name, tensor)));
  const row = el("tr.module",
    styled(el("td", toggle, el("span.name", node.name), node.kind !== node.name && remark(node.kind),
      node.copies > 1 && el("span.pill", `× ${node.copies}`)), indent(0)),
    tensors(node.inputs), tensors(node.outputs),
    el("td.right", node.bytes > 0 && bytes(node.bytes)),
    el("td.right", node.sent > 0 && bytes(node.sent)),
    el("td.right", node.seconds > 0 && seconds(node.seconds)));
  const inner = () => {
    const biggest = node.children.reduce((a, b) => (b.bytes * b.copies > a.bytes * a.copies ? b : a), node.children[0]);
    // The way to a fault is open, or else the way to the bulk of the model.
    const leads = (child) => child.isSuspect || (!node.isSuspect && (child === biggest || !child.children.length));
    return [
      ...node.parameters.map((parameter) => parameterRow(parameter, indent(38))),
      ...node.children.flatMap((child) => moduleRows(child, depth + 1, leads(child))),
    ].map((each) => Object.assign(each, { depth: each.depth ?? depth + 1 }));
  };
  row.depth = depth;
  toggle.ariaLabel = `Show the parts of ${node.name}`;
  toggle.ariaExpanded = isOpen;
  if (!node.parameters.length && !node.children.length) toggle.style.visibility = "hidden";
  toggle.onclick = () => {
    toggle.ariaExpanded = isOpen = !isOpen;
    while (row.nextSibling?.depth > depth) row.nextSibling.remove();
    if (isOpen) row.after(...inner());
  };
  return [row, ...(isOpen ? inner() : [])];
}

function modules(view) {
  const headings = ["Module", "Inputs, or parameter", "Outputs, or gradient (after backward → at the update)",
    "Parameters>", "Collectives>", view.hardware ? "Est. time>" : "Time>"];
  const tree = table(headings, view.tree.flatMap((node) => moduleRows(node, 0, node.isSuspect || node.bytes > 0)));
  tree.classList.add("tree");
  const key = [["R", "replicated"], ["I", "invariant"], ["V", "varying"], ["S(d)", "sharded"], ["P", "pending sum"]];
  return view.tree.length > 0 && section("modules", "Modules",
    [remark("Shapes are local. A folded layer shows the figures of one copy."), el("span.grow"),
      key.map(([kind, word]) => remark(el(`span.type.type-${kind[0]}`, kind), " ", word))], tree);
}

function unverified() {
  const rows = report.unverified.map((region) => el("tr",
    el("td.mono.nowrap", region.place), el("td", withCode(region.reason)),
    el("td.mono.faint", region.lines[0]?.[1].trim()), el("td.right", number(region.count))));
  return section("unverified", "Unverified", remark(rows.length ? "Types or values could not be followed here." : "Nothing was left out."),
    rows.length > 0 && table(["Place", "Reason", "Source", "Times>"], rows));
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
  document.body.append(el("main", header(view), view && tiles(view), findings(),
    view && [timeline(view), collectives(view), modules(view), atPeak(view)], unverified(), view && method(view),
    el("footer.faint.small", `spmd-types ${report.version}. Open `, files[0], " in Perfetto, and ", files[1], " in PyTorch's memory visualiser.")));
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.onchange = () => chart?.draw();
render(report.views[0]);
