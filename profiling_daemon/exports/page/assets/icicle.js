// The icicle: each layer is a box below the one around it, as wide as its branch's share.
//
// Only what can be seen is drawn, so the work depends on the width and not on the model. Siblings
// that are too narrow to click are drawn together as a *bundle*, which zooms like any other box.

const ICICLE_ROWS = 12;
const NARROWEST_BOX = 4; // pixels
const WIDEST_BUNDLE = 48;
const NARROWEST_LABEL = 28;
const LONGEST_TRAIL = 8;

class Icicle {
  constructor(figure, root) {
    this.chart = figure.querySelector(".boxes");
    this.trail = figure.querySelector(".trail");
    this.readout = figure.querySelector(".readout");
    this.top = root; // the node that fills the width
    this.boxes = new Map(); // by element
    this.width = 0;

    this.chart.addEventListener("click", (event) => this.choose(this.boxes.get(event.target)));
    this.chart.addEventListener("pointerover", (event) => this.describe(this.boxes.get(event.target)?.node));
    this.chart.addEventListener("pointerleave", () => this.describe(this.top));
    this.chart.addEventListener("focusin", (event) => {
      setTabStop(this.chart, event.target);
      this.describe(this.boxes.get(event.target).node);
    });
    const move = (find) => (event) => find(this.boxes.get(event.target))?.element.focus();
    onKeys(this.chart, {
      ArrowLeft: move((box) => this.beside(box, -1)),
      ArrowRight: move((box) => this.beside(box, 1)),
      ArrowUp: move((box) => box.above),
      ArrowDown: move((box) => box.below[0]),
      Escape: () => this.zoom(this.top.parent ?? this.top),
    });
    new ResizeObserver(() => {
      if (this.chart.clientWidth !== this.width) this.draw();
    }).observe(this.chart);
  }

  /** A click zooms in, and one on the top box zooms out again. */
  choose(box) {
    if (box) this.zoom(box.node === this.top ? (this.top.parent ?? this.top) : box.node);
  }

  zoom(node) {
    this.top = node;
    this.draw();
    this.chart.firstChild.focus({ preventScroll: true });
  }

  beside(box, step) {
    const row = [...this.boxes.values()].filter((other) => other.row === box.row);
    return row[row.indexOf(box) + step];
  }

  draw() {
    const hadFocus = this.chart.contains(document.activeElement);
    this.width = this.chart.clientWidth;
    const boxes = layOutIcicle(this.top, this.width);
    for (const box of boxes) box.element = boxElement(box, this.width);
    this.boxes = new Map(boxes.map((box) => [box.element, box]));
    setChildren(this.chart, this.boxes.keys());
    // It never shrinks, or zooming would move the page under the pointer.
    this.rows = Math.max(this.rows ?? 0, boxes.at(-1).row + 1);
    this.chart.style.setProperty("--rows", this.rows);
    setTabStop(this.chart, boxes[0].element);
    if (hadFocus) boxes[0].element.focus({ preventScroll: true });
    this.drawTrail();
    this.describe(this.top);
  }

  drawTrail() {
    const path = pathTo(this.top);
    path.splice(1, Math.max(0, path.length - LONGEST_TRAIL));
    const step = (node) => {
      const attributes = { "aria-current": node === this.top ? "true" : undefined };
      return button(attributes, node.label, () => this.zoom(node));
    };
    setChildren(this.trail, path.map(step));
  }

  describe(node) {
    if (!node) return;
    const heading = element("div", {}, element("b", {}, breakable(node.name)));
    for (const text of [node.type, node.backend]) {
      if (text) heading.append(" ", element("bdi", { class: "soft" }, text));
    }
    if (node.launch) heading.append(" ", launchTag());
    this.readout.replaceChildren(heading, element("div", {}, figuresSentence(node)));
  }
}

function figuresSentence(node) {
  const parts = [`${figureText(node, "branch")} of the time`];
  if (node.children.length && node.figures.share) parts.push(`${figureText(node, "share")} in itself`);
  for (const key of ["p50", "p99", "max", "count"]) {
    if (node.figures[key]) parts.push(`${key} ${figureText(node, key)}`);
  }
  return parts.join(" · ");
}

/** The boxes to draw, row by row and from the left. Positions are in pixels. */
function layOutIcicle(top, width) {
  const scale = top.branch ? width / top.branch : 0;
  const boxes = [{ node: top, left: 0, width, row: 0, below: [] }];
  for (const above of boxes) {
    const isOpen = above.row === 0 || above.node.kind !== "bundle";
    if (!isOpen || above.row + 1 === ICICLE_ROWS) continue;
    let left = above.left;
    for (const node of bundledChildren(above.node, scale)) {
      const box = { node, left, width: node.branch * scale, row: above.row + 1, above, below: [] };
      left += box.width;
      if (box.width < 1) continue;
      above.below.push(box);
      boxes.push(box);
    }
  }
  return boxes;
}

/** A node's children, with each run of narrow ones replaced by bundles. */
function bundledChildren(parent, scale) {
  const runs = [];
  let open = null;
  for (const child of parent.children) {
    const isNarrow = child.branch * scale < NARROWEST_BOX;
    if (!open || !isNarrow) runs.push((open = { members: [], branch: 0 }));
    open.members.push(child);
    open.branch += child.branch;
    if (!isNarrow || open.branch * scale >= WIDEST_BUNDLE) open = null;
  }
  return runs.map((run) => (run.members.length === 1 ? run.members[0] : bundle(parent, run)));
}

function bundle(parent, { members, branch }) {
  const label = plural(members.length, "small layer");
  const dominant = members.find((member) => member.branch > branch / 2);
  return {
    kind: "bundle",
    name: `${label}, from ${members[0].label} to ${members.at(-1).label}`,
    label,
    parent,
    children: members,
    branch,
    colour: dominant?.colour ?? 0,
    figures: { branch: [branch, `${(100 * branch).toFixed(1)}%`] },
  };
}

function boxElement({ node, left, width, row }, chartWidth) {
  const attributes = {
    type: "button",
    tabindex: -1,
    class: `box ${node.kind}${node.launch ? " launch" : ""}`,
    "aria-label": `${node.name}, ${figureText(node, "branch")}${node.launch ? ", launch time" : ""}`,
    style: `left: ${percent(left / chartWidth)}; width: ${percent(width / chartWidth)};
      --row: ${row}; --fill: var(--colour-${node.colour})`,
  };
  return element("button", attributes, width >= NARROWEST_LABEL ? node.label : "");
}
