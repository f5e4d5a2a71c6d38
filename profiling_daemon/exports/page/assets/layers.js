// A network's layers, from layer_tree.py. The icicle and the table both draw these nodes.

/** Links the nodes to each other, and returns them. The first is the network. */
function linkedNodes({ nodes, colouredTypes }) {
  for (const node of nodes) {
    node.parent = nodes[node.parent] ?? null;
    node.parent?.children.push(node);
    node.children = [];
    node.depth = node.parent ? node.parent.depth + 1 : 0;
    node.branch = node.figures.branch[0];
    node.colour = colouredTypes.indexOf(node.type) + 1; // 0 is the colour of all other types
  }
  // Without types, as in Arm NN's timeline, colour only tells layers from what holds them.
  if (!colouredTypes.length) {
    for (const node of nodes) node.colour = node.kind === "layer" && !node.children.length ? 1 : 0;
  }
  return nodes;
}

function figureText(node, key) {
  return node.figures[key]?.[1] ?? "";
}

/** The nodes from the network down to this one. */
function pathTo(node) {
  const path = [];
  for (let step = node; step; step = step.parent) path.push(step);
  return path.reverse();
}

function swatch(colour) {
  return element("span", { class: "swatch", style: `--fill: var(--colour-${colour})` });
}

function launchTag() {
  const title = "Only the time of handing the work to the device";
  return element("span", { class: "tag", title }, "launch");
}
