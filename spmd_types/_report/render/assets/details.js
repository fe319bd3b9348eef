// What the chart says of one event: beside the pointer, or pinned below, where it can be copied.

const REACH = 6; // In pixels.

class Details {
  constructor(chart) {
    this.chart = chart;
    const { memory } = chart.view;
    const levels = memory.map(([start, ...sizes], at) => ({ start, length: (memory[at + 1]?.[0] ?? chart.whole) - start, sizes }));
    // The memory curve is the last lane.
    this.lanes = [...chart.lanes.map((lane) => lane.spans), levels];
    this.chosen = null;
    this.tooltip = Object.assign(el("div.tooltip"), { hidden: true });
    this.pinned = Object.assign(el("div.pinned"), { ariaLive: "polite" });
  }

  nearest(lane, time) {
    const gap = ({ start, length }) => Math.max(start - time, time - start - length, 0);
    const spans = this.lanes[lane] ?? [];
    const span = spans.reduce((best, each) => (gap(each) <= gap(best) ? each : best), spans[0]);
    return span && { lane, span, gap: gap(span) };
  }

  under({ offsetX, offsetY }) {
    const { chart } = this, row = Math.floor((offsetY - RULER) / (LANE + GAP));
    const lane = offsetY > chart.top ? chart.lanes.length : row < chart.lanes.length ? row : -1;
    const found = offsetX >= GUTTER && this.nearest(lane, chart.time(offsetX));
    return found && found.gap <= (REACH * (chart.to - chart.from)) / chart.width ? found : null;
  }

  about({ span }) {
    return span.sizes ? aboutMemory(span.sizes) : aboutSpan(span, this.chart.view);
  }

  point(event) {
    const { tooltip } = this, found = this.under(event);
    tooltip.hidden = !found;
    if (!found) return;
    tooltip.replaceChildren(this.about(found));
    const left = Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 12);
    const below = event.clientY + 18 + tooltip.offsetHeight < innerHeight;
    const top = below ? event.clientY + 18 : event.clientY - tooltip.offsetHeight - 10;
    styled(tooltip, { left: `${Math.max(left, 0)}px`, top: `${top}px` });
  }

  pin(found) {
    this.chosen = found;
    this.pinned.replaceChildren(...(found ? [this.about(found)] : []));
    this.chart.draw();
  }

  press(event) {
    const { chart, chosen } = this, length = chart.to - chart.from;
    const middle = chosen ? chosen.span.start + chosen.span.length / 2 : (chart.from + chart.to) / 2;
    const along = { ArrowLeft: -1, ArrowRight: 1 }[event.key], across = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (factor) chart.show(middle - (length * factor) / 2, middle + (length * factor) / 2);
    else if (event.key === "Escape") this.pin(null);
    else if (along || across) this.goTo(chosen ? this.beside(along, across) : this.nearest(0, chart.from));
    else return;
    event.preventDefault();
  }

  beside(along, across) {
    const { lane, span } = this.chosen, spans = this.lanes[lane];
    if (along) return { lane, span: spans[spans.indexOf(span) + along] ?? span };
    let next = lane + across;
    while (this.lanes[next]?.length === 0) next += across;
    return this.nearest(next, span.start + span.length / 2) ?? this.chosen;
  }

  goTo(found) {
    const { chart } = this, length = chart.to - chart.from;
    if (!found) return;
    const { start, length: own } = found.span;
    if (start > chart.to || start + own < chart.from) chart.show(start - length / 2, start + length / 2);
    this.pin(found);
  }
}

function aboutSpan(span, view) {
  const time = `${micros(span.length)} ${view.hardware ? "estimated" : "measured"}`;
  const amounts = [time, span.size && bytes(span.size), span.work && flops(span.work)];
  return el("div",
    el("div.row", el("b", span.name), span.layout && el("code", span.layout), span.name !== span.phase && swatch(span.phase)),
    el("div", amounts.filter(Boolean).join(" · ")),
    span.types && el("div.mono", span.types),
    el("div.mono.faint", [span.module, span.place].filter(Boolean).join(" · ")));
}

function aboutMemory(sizes) {
  const rows = sizes.map((size, use) =>
    size > 0 && el("div.row", swatch(report.uses[use]), el("span.grow"), bytes(size)));
  return el("div", el("b", bytes(sum(sizes))), rows.reverse());
}
