// The timeline and the memory curve, on one canvas with one time axis, in microseconds.

const GUTTER = 84, RULER = 24, LANE = 22, GAP = 4, CURVE = 190;

class Chart {
  constructor(view) {
    this.view = view;
    this.whole = Math.max(view.totals.seconds * 1e6, 1);
    this.lanes = lanesOf(view);
    this.top = RULER + this.lanes.length * (LANE + GAP) + 22;
    this.totals = view.memory.map((row) => sum(row.slice(1)));
    this.highest = largest(this.totals);
    this.canvas = styled(el("canvas"), { height: `${this.top + CURVE + 6}px` });
    this.canvas.setAttribute("role", "application");
    this.canvas.tabIndex = 0;
    this.canvas.ariaLabel = "Timeline and memory. Arrow keys move among the events. The tables below give the totals.";
    this.details = new Details(this);
    this.reset = el("button", "Reset zoom");
    this.reset.onclick = this.canvas.ondblclick = () => this.show(0, this.whole);
    this.listen();
    this.show(0, this.whole);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  x(time) { return GUTTER + ((time - this.from) / (this.to - this.from)) * this.width; }
  time(x) { return this.from + ((x - GUTTER) / this.width) * (this.to - this.from); }
  y(size) { return this.top + CURVE * (1 - size / (this.highest * 1.06 || 1)); }
  get width() { return this.canvas.clientWidth - GUTTER; }

  show(from, to) {
    const length = Math.min(Math.max(to - from, 1), this.whole);
    this.from = Math.min(Math.max(from, 0), this.whole - length);
    this.to = this.from + length;
    this.reset.disabled = length === this.whole;
    this.draw();
  }

  listen() {
    const { canvas } = this;
    canvas.onpointerdown = (event) => {
      this.drag = [event.offsetX, event.offsetX];
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (!this.drag) return this.details.point(event);
      this.drag[1] = event.offsetX;
      this.details.tooltip.hidden = true;
      this.draw();
    };
    canvas.onpointerup = canvas.onpointercancel = (event) => {
      const [left, right] = (this.drag ?? [0, 0]).sort((a, b) => a - b);
      this.drag = null;
      if (right - left > 4) this.show(this.time(left), this.time(right));
      else if (event.type === "pointerup") this.details.pin(this.details.under(event));
      else this.draw();
    };
    canvas.onkeydown = (event) => this.details.press(event);
    canvas.onpointerleave = () => (this.details.tooltip.hidden = true);
    canvas.onwheel = (event) => {
      if (event.ctrlKey || event.metaKey) {
        const at = this.time(event.offsetX), factor = Math.exp(event.deltaY / 200);
        this.show(at - (at - this.from) * factor, at + (this.to - at) * factor);
      } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
        const shift = ((event.deltaX || event.deltaY) / this.width) * (this.to - this.from);
        this.show(this.from + shift, this.to + shift);
      } else return;
      event.preventDefault();
    };
  }

  // A canvas does not know CSS variables.
  paint(name) {
    return (this.paints[name] ??= getComputedStyle(styled(this.canvas, { color: colour(name) })).color);
  }

  draw() {
    const { canvas } = this, scale = devicePixelRatio;
    if (this.width <= 0) return;
    canvas.width = canvas.clientWidth * scale;
    canvas.height = canvas.clientHeight * scale;
    const pen = (this.pen = canvas.getContext("2d"));
    this.paints = {};
    pen.scale(scale, scale);
    pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    pen.textBaseline = "middle";
    this.drawScales();
    pen.beginPath();
    pen.rect(GUTTER, 0, this.width, canvas.clientHeight);
    pen.clip();
    this.lanes.forEach((lane, at) => this.drawLane(lane, RULER + at * (LANE + GAP)));
    this.drawMemory();
    this.drawChosen();
    if (this.drag) {
      pen.globalAlpha = 0.18;
      this.box("text", this.drag[0], RULER, this.drag[1] - this.drag[0], canvas.clientHeight);
    }
  }

  drawChosen() {
    if (!this.details.chosen) return;
    const { lane, span } = this.details.chosen, left = this.x(span.start);
    const [y, height] = span.sizes ? [this.top, CURVE] : [RULER + lane * (LANE + GAP), LANE];
    this.pen.strokeStyle = this.paint("text");
    this.pen.lineWidth = 2;
    this.pen.strokeRect(left, y, Math.max(this.x(span.start + span.length) - left, 1), height);
  }

  box(name, ...place) {
    this.pen.fillStyle = this.paint(name);
    this.pen.fillRect(...place);
  }

  write(name, text, x, y, align = "left", room = Infinity) {
    this.pen.fillStyle = this.paint(name);
    this.pen.textAlign = align;
    if (this.pen.measureText(text).width <= room) this.pen.fillText(text, x, y);
  }

  drawScales() {
    const step = roundStep(((this.to - this.from) * 110) / this.width);
    const [unit, name] = step >= 1e5 ? [1e6, "s"] : step >= 100 ? [1e3, "ms"] : [1, "µs"];
    for (let at = Math.ceil(this.from / step); at * step <= this.to; at++) {
      const x = Math.round(this.x(at * step)), text = Number(((at * step) / unit).toPrecision(10));
      this.box("rule", x, 4, 1, RULER - 8);
      this.write("faint", `${text} ${name}`, x + 5, 11, "left", GUTTER + this.width - x - 5);
    }
    this.lanes.forEach((lane, at) => {
      const y = RULER + at * (LANE + GAP);
      this.box("sunk", GUTTER, y, this.width, LANE);
      const name = lane.name.length > 12 ? `${lane.name.slice(0, 11)}…` : lane.name;
      this.write("faint", name, GUTTER - 10, y + LANE / 2, "right");
    });
    const size = 1024 ** Math.floor(Math.log2(this.highest || 1) / 10);
    const rise = Math.max(roundStep(this.highest / size / 5) * size, 1);
    for (let level = 0; level <= this.highest; level += rise) {
      this.box("rule", GUTTER, Math.round(this.y(level)), this.width, 1);
      const text = level >= size / 10 ? `${Number((level / size).toPrecision(4))} ${bytes(size).slice(2)}` : "0";
      this.write("faint", text, GUTTER - 10, this.y(level), "right");
    }
    this.write("faint", "memory", GUTTER - 10, this.top - 6, "right");
  }

  drawLane(lane, y) {
    // Spans narrower than a pixel share it. Its shade shows how much of it they fill.
    const slivers = new Map();
    for (const span of lane.spans) {
      const left = this.x(span.start), width = this.x(span.start + span.length) - left;
      if (left + width < GUTTER || left > GUTTER + this.width) continue;
      if (width < 3) {
        for (let x = Math.floor(left); x <= left + width; x++) {
          const part = Math.min(x + 1, left + width) - Math.max(x, left);
          slivers.set(x, [span.phase, (slivers.get(x)?.[1] ?? 0) + part]);
        }
        continue;
      }
      const from = Math.max(left, GUTTER), room = Math.min(left + width, GUTTER + this.width) - from;
      this.box(span.phase, from, y, room - 0.5, LANE);
      if (room > 20) this.write("card", span.name, from + 5, y + LANE / 2, "left", room - 9);
    }
    for (const [x, [phase, filled]] of slivers) {
      this.pen.globalAlpha = Math.min(0.45 + 0.55 * filled, 1);
      this.box(phase, x, y, 1, LANE);
    }
    this.pen.globalAlpha = 1;
  }

  trace(heights) {
    const { pen } = this, rows = this.view.memory;
    pen.beginPath();
    rows.forEach((row, at) => {
      pen.lineTo(this.x(row[0]), this.y(heights[at]));
      pen.lineTo(this.x(rows[at + 1]?.[0] ?? this.whole), this.y(heights[at]));
    });
  }

  drawMemory() {
    const { pen, view } = this;
    if (!view.memory.length) return;
    for (let use = report.uses.length; use > 0; use--) {
      if (!view.memory.some((row) => row[use])) continue;
      this.trace(view.memory.map((row) => sum(row.slice(1, use + 1))));
      pen.lineTo(this.x(this.whole), this.y(0));
      pen.lineTo(this.x(view.memory[0][0]), this.y(0));
      pen.fillStyle = this.paint(report.uses[use - 1]);
      pen.fill();
    }
    pen.lineWidth = 1.5;
    pen.lineJoin = "round";
    for (const phase of report.phases) {
      pen.save();
      pen.beginPath();
      for (const span of this.lanes[0].spans.filter((each) => each.phase === phase)) {
        const left = this.x(span.start);
        pen.rect(left, this.top, this.x(span.start + span.length) - left, CURVE);
      }
      pen.clip();
      this.trace(this.totals);
      pen.strokeStyle = this.paint(phase);
      pen.stroke();
      pen.restore();
    }
    if (view.capacity && view.capacity < this.highest) {
      for (let x = GUTTER; x < GUTTER + this.width; x += 9) this.box("text", x, this.y(view.capacity), 5, 1);
      this.write("text", `one device: ${bytes(view.capacity)}`, GUTTER + 8, this.y(view.capacity) - 9);
    }
    const x = this.x(view.memory[this.totals.indexOf(this.highest)][0]), y = this.y(this.highest);
    if (x < GUTTER || x > GUTTER + this.width) return;
    const isRight = x > GUTTER + this.width - 110;
    this.box("text", x - 0.5, y - 20, 1, 20);
    this.write("text", `peak ${bytes(this.highest)}`, x + (isRight ? -6 : 6), y - 14, isRight ? "right" : "left");
  }
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least || 1));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

function lanesOf({ timeline, axes }) {
  const plain = ([start, length, phase, name]) =>
    ({ start, length, phase: report.phases[phase], name: name ?? report.phases[phase] });
  const lanes = ["compute", ...axes.map(([axis]) => axis)].map((name) => ({ name, spans: [] }));
  for (const [start, length, label, module] of timeline.events) {
    const [name, layout, types, place, size, work, lane, phase] = timeline.labels[label];
    const details = { layout, types, place, size, work, module: timeline.modules[module] };
    lanes[lane].spans.push({ ...plain([start, length, phase, name]), ...details });
  }
  const blocks = timeline.blocks.length ? [{ name: "module", spans: timeline.blocks.map(plain) }] : [];
  return [{ name: "phase", spans: timeline.phases.map(plain) }, ...blocks, ...lanes];
}
