// The verdict and the findings, linked to each other and to the tree.

const MOST_ROWS = 8;
const TONES = { verified: "good", wrong: "error", unknown: "warning" };
// A bar spans these powers of ten: from rounding in float32 to a gradient that is ten times off.
const CLOSEST = -8, FARTHEST = 1;

// It is green only if something was trained, and nothing is in doubt.
function standing() {
  const { trained, verified, wrong, unknown } = report.verdict;
  if (report.failed) return el("span.pill.error", "the run failed");
  if (!trained) return el("span.pill", "no parameter was updated");
  if (verified < trained) {
    return el(`span.pill.${wrong ? "error" : "warning"}`, `${number(wrong || unknown)} of ${number(trained)} ${wrong ? "wrong" : "unknown"}`);
  }
  const isClean = report.diagnostics.every((found) => found.severity !== "error");
  return isClean && el("span.pill.good", "every parameter verified");
}

function distanceCells({ distance, standing }) {
  if (distance === null) return [el("td.right"), el("td")];
  const power = typeof distance === "number" ? Math.log10(distance) : FARTHEST;
  const part = Math.min(Math.max(power - CLOSEST, 0), FARTHEST - CLOSEST);
  return [el("td.right", typeof distance !== "number" ? distance : distance && distance.toExponential(1)),
    bar(part, FARTHEST - CLOSEST, TONES[standing])];
}

function verdict(view) {
  const { text, parameters, trained } = report.verdict;
  const isMeasured = parameters.some((each) => each.distance !== null);
  const headings = ["Parameter", "Verdict", ...(isMeasured ? ["Distance>", ""] : []), "Finding"];
  const row = (at) => {
    const each = parameters[at], place = view?.parameterPlaces[at];
    const found = report.diagnostics[each.finding];
    return el(`tr.${each.standing}`,
      el("td.mono.place", place ? treeLink(place, each.name) : each.name),
      el("td", el(`span.pill.${TONES[each.standing]}`, each.standing)),
      isMeasured && distanceCells(each),
      el("td", found ? link(`finding-${each.finding}`, found.code) : each.code,
        each.reason && [" ", el("span.faint", withCode(each.reason), each.place && `, at ${each.place}`)]));
  };
  // Measured rows stay in the order of backward, which shows where a gradient first goes wrong.
  const gravity = (at) => ["wrong", "unknown", "verified"].indexOf(parameters[at].standing);
  const gravest = [...parameters.keys()].sort((a, b) => gravity(a) - gravity(b));
  const rows = (most) => (isMeasured ? gravest.slice(0, most).sort((a, b) => a - b) : gravest.slice(0, most)).map(row);
  const listing = table(headings, rows(MOST_ROWS));
  const more = el("button", `Show all ${number(trained)}`);
  more.ariaExpanded = false;
  more.onclick = () => {
    const isAll = more.ariaExpanded === "false";
    more.ariaExpanded = isAll;
    more.textContent = isAll ? `Show only ${MOST_ROWS}` : `Show all ${number(trained)}`;
    listing.querySelector("tbody").replaceChildren(...labelled(headings, rows(isAll ? trained : MOST_ROWS)));
  };
  return section("verdict", "Verdict", [el("span", text), el("span.grow"), trained > MOST_ROWS && more],
    trained > 0 && [meter(Object.entries(TONES).map(([name, tone]) => [tone, report.verdict[name]])), listing],
    isMeasured && el("p.faint.small",
      "In the order of backward. A distance is from the true gradient, as a part of that gradient's norm; the bars are logarithmic."));
}

function source({ lines, line, columns: [from, to] }) {
  return el("pre.source", lines.map(([at, text]) => {
    const letters = [...text], cut = (...ends) => letters.slice(...ends).join("");
    const end = to ? to - 1 : letters.length;
    const parts = at === line && from ? [cut(0, from - 1), el("mark", cut(from - 1, end)), cut(end)] : text;
    return el(at === line ? "div.culprit" : "div", el("span.number", at), parts);
  }));
}

// A finding is in the module that was running, or else at the first parameter that it reaches.
function placeOf(view, at) {
  const place = view?.findingPlaces[at];
  if (place) return treeLink(place, place[2]);
  const row = report.verdict.parameters.findIndex((each, row) => each.finding === at && view?.parameterPlaces[row]);
  return row >= 0 && treeLink(view.parameterPlaces[row], report.verdict.parameters[row].name);
}

function findings(view) {
  const order = (at) => ["error", "warning", "hint"].indexOf(report.diagnostics[at].severity);
  const items = [...report.diagnostics.keys()].sort((a, b) => order(a) - order(b)).map((at) => {
    const found = report.diagnostics[at], layer = placeOf(view, at);
    return withId(`finding-${at}`, el(`div.finding.${found.severity}`,
      el("div.row", el("span.pill", `${found.severity} ${found.code}`), el("span.message", withCode(found.message))),
      el("div.mono.faint", found.place, found.count > 1 && ` · seen ${number(found.count)} times`, layer && [" · ", layer]),
      found.lines.length > 0 && source(found),
      found.notes.length > 0 && el("pre.notes", found.notes.join("\n")),
      found.help && el("p", el("b", "Help: "), withCode(found.help))));
  });
  const hidden = report.suppressed > 0 && remark(`${number(report.suppressed)} suppressed`);
  return (items.length > 0 || hidden) && section("findings", "Findings", hidden, items);
}
