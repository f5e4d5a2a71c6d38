// Brings the report's page to life.

for (const table of document.querySelectorAll(".layer-table")) {
  const tree = dataOf(table);
  const nodes = linkedNodes(tree);
  const icicle = table.closest(".network").querySelector(".icicle");
  if (icicle) {
    new Icicle(icicle, nodes[0]);
    const key = (type, index) => element("span", {}, swatch(index + 1), element("bdi", {}, type));
    icicle.querySelector(".legend").prepend(...tree.colouredTypes.map(key));
  }
  new LayerTable(table, nodes);
}

for (const section of document.querySelectorAll(".slow-list")) new SlowList(section);
for (const section of document.querySelectorAll(".over-time")) new TimePlots(section);
