// What every page's scripts share. A page's scripts are joined into one module, after this one.

/** Makes an element. Strings among the children become text, so a name is never markup. */
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) made.setAttribute(name, value);
  }
  made.append(...children);
  return made;
}

/** Replaces an element's children with a list, which may be too long to spread. */
function setChildren(parent, children) {
  const fragment = document.createDocumentFragment();
  for (const child of children) fragment.append(child);
  parent.replaceChildren(fragment);
}

/** A name that may wrap between its parts, and whose direction does not affect its neighbours. */
function breakable(name) {
  const parts = name.split(/(?<=[./])(?=\D)|(?<=[a-z]{4})(?=[A-Z])/);
  return element("bdi", {}, ...parts.flatMap((part) => [element("wbr"), part]).slice(1));
}

function button(attributes, label, onClick) {
  const made = element("button", { type: "button", ...attributes }, label);
  made.addEventListener("click", onClick);
  return made;
}

/** Reads the JSON that a template put inside an element. */
function dataOf(container) {
  return JSON.parse(container.querySelector(":scope > script[type='application/json']").text);
}

function percent(fraction) {
  return `${100 * fraction}%`;
}

function plural(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Calls the action that is named after the key, unless the key belongs to a browser's shortcut. */
function onKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

/** Makes one element the only stop of the Tab key in a container. Arrow keys reach the others. */
function setTabStop(container, stop) {
  container.querySelector("[tabindex='0']")?.setAttribute("tabindex", "-1");
  stop?.setAttribute("tabindex", "0");
}

document.documentElement.classList.add("scripted");
