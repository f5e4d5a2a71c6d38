// The table of layers: a tree that folds, or a flat list. Both sort and filter.
//
// Every change works out all rows anew, and draws only the first of them.

const ROWS_AT_FIRST = 25; // the tree opens its largest branches until it has this many
const ROWS_AT_ONCE = 200;
const DEEPEST_INDENT = 12;

// A column with a `needs` is hidden on a narrower screen, until all columns are asked for.
const LAYER_COLUMNS = [
  { key: "name", title: "Layer", isText: true },
  { key: "type", title: "Type", isText: true, needs: "tablet" },
  { key: "backend", title: "Backend", isText: true, needs: "desktop" },
  { key: "branch", title: "Branch", hint: "Share of this layer and all inside it" },
  { key: "share", title: "Share", hint: "Self time, as a part of all the time" },
  { key: "self", title: "Self", hint: "Time in which no layer inside it ran", needs: "desktop" },
  { key: "total", title: "Total", hint: "Time of all its executions", needs: "desktop" },
  { key: "count", title: "Count", needs: "desktop" },
  { key: "mean", title: "Mean", needs: "desktop" },
  { key: "p50", title: "p50", needs: "tablet" },
  { key: "p99", title: "p99" },
  { key: "max", title: "Max", needs: "desktop" },
];

class LayerTable {
  constructor(section, nodes) {
    this.section = section;
    this.head = section.querySelector("thead tr");
    this.body = section.querySelector("tbody");
    this.root = nodes[0];
    this.nodes = nodes.slice(1);
    this.layers = this.nodes.filter((node) => node.kind === "layer");
    this.isNested = this.nodes.some((node) => node.children.length);
    this.isTree = this.isNested;
    this.sortKey = this.isTree ? null : "share"; // null is the order in which layers ran
    this.isReversed = false;
    this.words = [];
    this.unfiltered = largestBranches(this.root);
    this.unfolded = this.unfiltered;
    this.rowNodes = new Map(); // by row
    section.classList.toggle("nested", this.isNested);
    this.listen();
    this.drawHead();
    this.restart();
  }

  listen() {
    const on = (selector, type, action) => this.section.querySelector(selector).addEventListener(type, action);
    on(".filter", "input", (event) => this.filter(event.target.value));
    on(".as-tree", "click", () => this.arrange(true));
    on(".as-list", "click", () => this.arrange(false));
    on(".unfold-all", "click", () => this.unfoldOnly(this.nodes));
    on(".fold-all", "click", () => this.unfoldOnly([]));
    on(".more", "click", () => {
      const firstNew = this.body.rows.length;
      this.limit = Math.max(ROWS_AT_ONCE, 2 * this.limit);
      this.drawRows();
      this.body.rows[firstNew].focus({ preventScroll: true });
    });
    const nodeOf = (event) => this.rowNodes.get(event.target.closest("tr"));
    const toggle = (event) => this.setUnfolded(nodeOf(event), !this.unfolded.has(nodeOf(event)));
    on("tbody", "click", (event) => {
      if (event.target.closest("td.name") && getSelection().isCollapsed) toggle(event);
    });
    on("tbody", "focusin", (event) => setTabStop(this.body, event.target));
    onKeys(this.body, {
      ArrowDown: (event) => event.target.nextElementSibling?.focus(),
      ArrowUp: (event) => event.target.previousElementSibling?.focus(),
      Home: () => this.body.firstElementChild.focus(),
      End: () => this.body.lastElementChild.focus(),
      ArrowRight: (event) => this.setUnfolded(nodeOf(event), true),
      ArrowLeft: (event) => {
        if (event.target.ariaExpanded === "true") this.setUnfolded(nodeOf(event), false);
        else if (this.isTree) this.focusOn(nodeOf(event).parent);
      },
      Enter: toggle,
      " ": toggle,
    });
  }

  /** Keeps the layers that have every word in their name, type or backend. */
  filter(text) {
    this.words = text.toLowerCase().split(/\s+/).filter(Boolean);
    this.unfolded = this.words.length ? new Set(this.nodes) : this.unfiltered;
    this.restart();
  }

  matches(node) {
    node.searched ??= `${node.name} ${node.type} ${node.backend}`.toLowerCase();
    return this.words.every((word) => node.searched.includes(word));
  }

  arrange(isTree) {
    this.isTree = isTree;
    this.sortKey = isTree ? null : "share";
    this.isReversed = false;
    this.drawHead();
    this.restart();
  }

  sortBy(key) {
    this.isReversed = key === this.sortKey && !this.isReversed;
    this.sortKey = key;
    this.markSorted();
    this.restart();
  }

  unfoldOnly(nodes) {
    this.unfolded.clear();
    for (const node of nodes) this.unfolded.add(node);
    this.restart();
  }

  setUnfolded(node, isUnfolded) {
    if (!this.isTree || !node.children.length) return;
    if (isUnfolded) this.unfolded.add(node);
    else this.unfolded.delete(node);
    this.drawRows();
    this.focusOn(node);
  }

  focusOn(node) {
    for (const [row, rowNode] of this.rowNodes) {
      if (rowNode === node) row.focus();
    }
  }

  restart() {
    this.limit = this.isTree ? ROWS_AT_ONCE : ROWS_AT_FIRST;
    this.drawRows();
  }

  /** Texts sort upwards and figures downwards, until reversed. What has no figure comes last. */
  sorted(nodes) {
    const key = this.sortKey;
    if (!key) return nodes;
    const sign = this.isReversed ? -1 : 1;
    if (LAYER_COLUMNS.find((column) => column.key === key).isText) {
      const collator = new Intl.Collator("en", { numeric: true });
      return [...nodes].sort((a, b) => sign * collator.compare(a[key], b[key]));
    }
    const rank = (node) => (node.figures[key] ? -sign * node.figures[key][0] : Number.MAX_VALUE);
    return [...nodes].sort((a, b) => rank(a) - rank(b));
  }

  /** The matches and the layers around them, without what is folded away. */
  treeRows(matches) {
    const kept = new Set(matches);
    for (const node of kept) kept.add(node.parent ?? node);
    const rows = [];
    const waiting = [this.root];
    while (waiting.length) {
      const node = waiting.pop();
      if (node !== this.root) rows.push(node);
      if (node !== this.root && !this.unfolded.has(node)) continue;
      const children = this.sorted(node.children.filter((child) => kept.has(child)));
      for (const child of children.reverse()) waiting.push(child);
    }
    return rows;
  }

  drawHead() {
    const backends = new Set(this.layers.map((node) => node.backend).filter(Boolean));
    const isNeeded = {
      type: this.layers.some((node) => node.type),
      backend: backends.size > 1,
      branch: this.isTree,
      self: this.layers.some((node) => node.children.length),
    };
    this.columns = LAYER_COLUMNS.filter((column) => isNeeded[column.key] ?? true);
    const heading = (column) => {
      const sorter = button({ title: column.hint }, column.title, () => this.sortBy(column.key));
      return element("th", { scope: "col", class: columnClasses(column) }, sorter);
    };
    setChildren(this.head, this.columns.map(heading));
    this.markSorted();
    this.section.classList.toggle("tree", this.isTree);
    this.section.querySelector("table").role = this.isTree ? "treegrid" : "grid";
    this.section.querySelector(".as-tree").ariaPressed = this.isTree;
    this.section.querySelector(".as-list").ariaPressed = !this.isTree;
  }

  markSorted() {
    this.columns.forEach((column, index) => {
      const direction = Boolean(column.isText) === this.isReversed ? "descending" : "ascending";
      this.head.cells[index].ariaSort = column.key === this.sortKey ? direction : null;
    });
  }

  drawRows() {
    const matches = this.nodes.filter((node) => node.kind !== "folder" && this.matches(node));
    const rows = this.isTree ? this.treeRows(matches) : this.sorted(matches);
    this.rowNodes = new Map(rows.slice(0, this.limit).map((node) => [this.row(node), node]));
    setChildren(this.body, this.rowNodes.keys());
    setTabStop(this.body, this.body.firstElementChild);

    const more = this.section.querySelector(".more");
    more.hidden = rows.length <= this.limit;
    more.textContent = `Show more (${plural(rows.length - this.rowNodes.size, "row")} left)`;
    this.section.querySelector(".tally").textContent = this.tally(matches);
  }

  tally(matches) {
    const all = plural(this.layers.length, "layer");
    if (!this.words.length) return all;
    const layers = matches.filter((node) => node.kind === "layer");
    const share = layers.reduce((sum, node) => sum + (node.figures.share?.[0] ?? 0), 0);
    return `${layers.length.toLocaleString("en")} of ${all}, with ${(100 * share).toFixed(1)}% of the time`;
  }

  row(node) {
    const folds = this.isTree && node.children.length;
    const attributes = {
      tabindex: -1,
      class: this.matches(node) ? undefined : "soft",
      "aria-level": this.isTree ? node.depth : undefined,
      "aria-expanded": folds ? this.unfolded.has(node) : undefined,
    };
    return element("tr", attributes, ...this.columns.map((column) => this.cell(node, column)));
  }

  cell(node, column) {
    const cell = element("td", { class: columnClasses(column) });
    if (column.key === "name") {
      cell.title = node.name;
      cell.style.setProperty("--indent", this.isTree ? Math.min(node.depth - 1, DEEPEST_INDENT) : 0);
      cell.append(breakable(this.isTree ? node.label : node.name));
      if (node.launch) cell.append(" ", launchTag());
    } else if (column.isText) {
      cell.title = node[column.key];
      if (column.key === "type" && node.type) cell.append(swatch(node.colour));
      cell.append(element("bdi", {}, node[column.key]));
    } else {
      if (column.key === (this.isTree ? "branch" : "share")) {
        cell.classList.add("bar");
        cell.style.setProperty("--part", percent(node.figures[column.key]?.[0] ?? 0));
      }
      cell.append(figureText(node, column.key));
    }
    return cell;
  }
}

function columnClasses(column) {
  return `${column.key}${column.isText ? "" : " figure"}${column.needs ? ` needs-${column.needs}` : ""}`;
}

/** The nodes to unfold at first: the largest branches, for as long as the rows fit a screen. */
function largestBranches(root) {
  const unfolded = new Set();
  let folded = root.children.filter((node) => node.children.length);
  let rows = root.children.length;
  while (folded.length) {
    const largest = folded.reduce((best, node) => (node.branch > best.branch ? node : best));
    rows += largest.children.length;
    if (rows > ROWS_AT_FIRST && unfolded.size) break;
    unfolded.add(largest);
    folded = folded.filter((node) => node !== largest).concat(largest.children.filter((node) => node.children.length));
  }
  return unfolded;
}
