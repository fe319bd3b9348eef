// The module tree. Rows are made when their module is opened.

function types([, axes, why]) {
  const chip = ([axis, kind]) => (kind.endsWith("?")
    ? Object.assign(el("span.type.guess", `${axis}: ${kind}`), { title: "a guess, from an operand that has no type" })
    : el(`span.type.type-${kind[0]}`, `${axis}: ${kind}`));
  return [axes.map(chip), why && el("span.type", why)];
}

const value = (name, tensor) => el("div.value", name && remark(name, " "), el("code", tensor[0]), types(tensor));
const markOf = ({ mark }) => mark && el(`span.pill.${TONES[mark]}`, mark);
const holds = (node, wanted) => node.number === wanted || node.children.some((child) => holds(child, wanted));
const treeRows = () => [...document.querySelectorAll("#modules tbody tr")];

// Opens the way to a module, or to one of its parameters, and goes there.
function treeLink([wanted, parameter], text) {
  const anchor = link("modules", text);
  anchor.onclick = (event) => {
    event.preventDefault();
    const leadsOn = (row) => row.node && !row.isOpen && holds(row.node, wanted);
    for (let row; (row = treeRows().find(leadsOn)); ) row.toggle();
    const target = treeRows().find((row) => row.place[0] === wanted && row.place[1] === parameter);
    target.tabIndex = -1;
    target.focus({ preventScroll: true });
    target.scrollIntoView({ block: "center" });
  };
  return anchor;
}

function parameterRow(parameter, node, depth) {
  const { afterBackward, atStep } = parameter;
  const gradients = [afterBackward, atStep].filter(Boolean);
  const isReduced = gradients.length === 2 && String(afterBackward) !== String(atStep);
  const row = el(parameter.isSuspect || parameter.mark === "wrong" ? "tr.parameter.suspect" : "tr.parameter",
    el("td", el("span.mono", parameter.name), parameter.isSuspect ? el("span.pill.error", "not summed") : markOf(parameter)),
    el("td", value("", parameter.value)),
    el("td", gradients.length > 0 &&
      el("div.value", remark("grad"), types(gradients[0]), isReduced && [remark(" →"), types(atStep)])),
    el("td.right.faint", bytes(parameter.bytes)), el("td"), el("td"));
  return placed(row, depth, [node.number, parameter.name]);
}

function placed(row, depth, place) {
  row.style.setProperty("--depth", depth);
  return Object.assign(row, { depth, place });
}

// Returns the rows that are visible now.
function moduleRows(node, depth, isOpen, headings) {
  const toggle = el("button.toggle");
  const tensors = (named, side) => el(`td.${side}`, named.map(([name, tensor]) => value(named.length > 1 && name, tensor)));
  const found = node.findings.map((at) => {
    const { code, severity } = report.diagnostics[at];
    return Object.assign(link(`finding-${at}`, code), { className: `pill ${severity}` });
  });
  const row = placed(el("tr.module",
    el("td", toggle, el("span.name", node.name), node.kind !== node.name && remark(node.kind),
      node.copies > 1 && el("span.pill", `× ${node.copies}`), found.slice(0, MOST_PLACES), markOf(node)),
    tensors(node.inputs, "inputs"), tensors(node.outputs, "outputs"),
    el("td.right", node.bytes > 0 && bytes(node.bytes)),
    el("td.right", node.sent > 0 && bytes(node.sent)),
    el("td.right", node.seconds > 0 && seconds(node.seconds))), depth, [node.number, null]);
  const inner = () => {
    const biggest = node.children.reduce((a, b) => (b.bytes * b.copies > a.bytes * a.copies ? b : a), node.children[0]);
    // The way to a fault is open, or else the way to the bulk of the model.
    const leads = (child) => child.isSuspect || (!node.isSuspect && (child === biggest || !child.children.length));
    return [
      ...node.parameters.map((parameter) => parameterRow(parameter, node, depth + 1)),
      ...node.children.flatMap((child) => moduleRows(child, depth + 1, leads(child), headings)),
    ];
  };
  Object.assign(row, { node, isOpen });
  toggle.ariaLabel = `Show the parts of ${node.name}`;
  toggle.ariaExpanded = isOpen;
  if (!node.parameters.length && !node.children.length) toggle.style.visibility = "hidden";
  toggle.onclick = row.toggle = () => {
    toggle.ariaExpanded = row.isOpen = !row.isOpen;
    while (row.nextSibling?.depth > depth) row.nextSibling.remove();
    if (row.isOpen) row.after(...labelled(headings, inner()));
  };
  return [row, ...(isOpen ? inner() : [])];
}

function modules(view) {
  const headings = ["Module", "Inputs, or parameter", "Outputs, or gradient (after backward → at the update)",
    "Parameters>", "Collectives>", view.hardware ? "Est. time>" : "Time>"];
  const tree = table(headings, view.tree.flatMap((node) => moduleRows(node, 0, node.isSuspect || node.bytes > 0, headings)));
  tree.classList.add("tree");
  const key = [["R", "replicated"], ["I", "invariant"], ["V", "varying"], ["S(d)", "sharded"], ["P", "pending sum"]];
  return view.tree.length > 0 && section("modules", "Modules",
    [remark("Shapes are local. A folded layer shows the figures of one copy."), el("span.grow"),
      key.map(([kind, word]) => remark(el(`span.type.type-${kind[0]}`, kind), " ", word)),
      remark(el("span.type.guess", "R?"), " guessed")], tree);
}
