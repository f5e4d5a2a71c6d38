// The plots over time: one cursor that runs through all of them, and the choice of a stretch.

class TimePlots {
  constructor(section) {
    this.section = section;
    this.views = dataOf(section);
    this.plots = [...section.querySelectorAll(".time-plot")].map((figure) => ({
      area: figure.querySelector(".area"),
      output: figure.querySelector("output"),
      readings: dataOf(figure).map(([x, text]) => ({ x, text })),
    }));
    this.switches = [...section.querySelectorAll(".views button")];
    this.switches.forEach((choice, index) => choice.addEventListener("click", () => this.showView(index)));
    for (const plot of this.plots) this.listen(plot);
    this.showView(0);
  }

  listen(plot) {
    const point = (event) => {
      const { left, width } = plot.area.getBoundingClientRect();
      const x = this.view.left + ((event.clientX - left) / width) * this.view.width;
      this.moveCursor(this.nearest(plot, x)?.x ?? x);
    };
    plot.area.tabIndex = 0;
    plot.area.addEventListener("pointermove", point);
    plot.area.addEventListener("pointerdown", point);
    plot.area.addEventListener("pointerleave", (event) => {
      if (event.pointerType !== "touch") this.moveCursor(null);
    });
    const step = (find) => () => this.moveCursor(find(this.inView(plot))?.x ?? this.cursor);
    onKeys(plot.area, {
      ArrowRight: step((readings) => readings.find(({ x }) => x > (this.cursor ?? -1))),
      ArrowLeft: step((readings) => readings.findLast(({ x }) => x < (this.cursor ?? Infinity))),
      Home: step((readings) => readings[0]),
      End: step((readings) => readings.at(-1)),
      Escape: () => this.moveCursor(null),
    });
  }

  showView(index) {
    this.view = this.views[index];
    this.switches.forEach((choice, other) => (choice.ariaPressed = other === index));
    for (const svg of this.section.querySelectorAll("svg")) svg.setAttribute("viewBox", this.view.box);
    for (const ticks of this.section.querySelectorAll("[data-view]")) {
      ticks.hidden = Number(ticks.dataset.view) !== index;
    }
    this.moveCursor(null);
  }

  inView(plot) {
    return plot.readings.filter(({ x }) => x >= this.view.left && x <= this.view.left + this.view.width);
  }

  /** The reading next to a position, unless none is near. */
  nearest(plot, position) {
    let best = null;
    let distance = this.view.width / 20;
    for (const reading of this.inView(plot)) {
      if (Math.abs(reading.x - position) < distance) {
        best = reading;
        distance = Math.abs(reading.x - position);
      }
    }
    return best;
  }

  /** Puts the cursor at a position in the SVGs, or takes it away for null. */
  moveCursor(x) {
    this.cursor = x;
    this.section.classList.toggle("has-cursor", x !== null);
    this.section.style.setProperty("--cursor", percent((x - this.view.left) / this.view.width));
    for (const plot of this.plots) {
      plot.output.ariaLive = plot.area === document.activeElement ? "polite" : "off";
      plot.output.textContent = x === null ? "" : (this.nearest(plot, x)?.text ?? "");
    }
  }
}
