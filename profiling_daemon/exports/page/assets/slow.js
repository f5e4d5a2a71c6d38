// A network's slow inferences: arrow keys in their list, and the links between it and their marks.

class SlowList {
  constructor(section) {
    this.section = section;
    for (const slow of section.querySelectorAll(".slow")) this.link(slow);
    const move = (find) => (event) => {
      const titles = [...section.querySelectorAll("summary")].filter((title) => title.checkVisibility());
      const current = event.target.closest("details").querySelector("summary");
      this.moveTo(find(titles, titles.indexOf(current)));
    };
    onKeys(section, {
      ArrowDown: move((titles, index) => titles[index + 1]),
      ArrowUp: move((titles, index) => titles[index - 1]),
      Home: move((titles) => titles[0]),
      End: move((titles) => titles.at(-1)),
    });
  }

  /** An inference has a mark in each view of the time axis. */
  link(slow) {
    const marks = [...document.querySelectorAll(`.mark[href="#${slow.id}"]`)];
    slow.addEventListener("toggle", () => {
      for (const mark of marks) mark.classList.toggle("chosen", slow.open);
    });
    for (const mark of marks) {
      mark.addEventListener("click", (event) => {
        event.preventDefault();
        this.choose(slow);
        slow.scrollIntoView({ block: "center" });
      });
    }
    slow.querySelector(".to-mark")?.addEventListener("click", (event) => {
      event.preventDefault();
      marks.find((mark) => mark.checkVisibility())?.focus();
    });
  }

  /** While one is open, the choice follows the focus. */
  moveTo(title) {
    if (!title) return;
    const follows = title.parentElement.matches(".slow") && this.section.querySelector(".slow[open]");
    if (follows) this.choose(title.parentElement);
    else title.focus();
  }

  choose(slow) {
    slow.closest(".others")?.toggleAttribute("open", true);
    slow.open = true;
    slow.querySelector("summary").focus();
  }
}
