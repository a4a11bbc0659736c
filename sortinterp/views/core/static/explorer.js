// The explorer's controls, which drive one panel for each agent.

const PLAY_MILLISECONDS = 700;

const SKELETON = `
  <div class="explorer">
    <div class="controls">
      <label>Sequence <input type="text" autocomplete="off" spellcheck="false" aria-describedby="problem"></label>
      <div class="buttons">
        <button name="shuffle">Shuffle</button>
        <button name="restart">Restart</button>
        <button name="back">Back</button>
        <button name="step">Step</button>
        <button name="play">Play</button>
      </div>
    </div>
    <div id="problem" role="alert"></div>
    <div class="panels"></div>
    <p class="hint">Drag an attention bar, tap above it, or reach it with Tab and press the arrow keys, and watch the
      choice change. The other weights are rescaled so that the row still sums to 1.</p>
  </div>`;

class Explorer {
  constructor(root, { agents, tasks, length, sequence }) {
    tasks = tasks.map((fields) => new Task(fields));
    agents = agents.map((agent) => ({ ...agent, task: tasks[agent.task] }));
    const find = (selector) => root.querySelector(selector);
    Object.assign(this, { agents, length, timer: null, input: find("input"), problem: find("#problem") });
    this.shelf = find(".panels");
    this.panels = agents.map((agent) => new Panel(this.shelf, agent, length, this.edit.bind(this)));
    this.buttons = [...root.querySelectorAll(".buttons button")];
    for (const button of this.buttons) {
      button.addEventListener("click", () => button.ariaDisabled === "true" || this[button.name]());
    }
    new ResizeObserver(() => requestAnimationFrame(() => this.placeButtons())).observe(this.shelf);
    this.input.addEventListener("input", () => this.restart());
    this.input.addEventListener("keydown", ({ key }) => key === "Enter" && this.canStep && this.step());
    this.input.value = sequence;
    this.restart();
  }

  get canStep() {
    return !this.shelf.inert && this.sorts.some((sort) => sort.canStep);
  }

  /** A panel under the first row is far from the controls, so it shows buttons of its own. */
  placeButtons() {
    const top = this.panels[0].element.offsetTop;
    for (const { element } of this.panels) element.classList.toggle("far", element.offsetTop > top);
  }

  /** Start again from what is typed. While that is no sequence, the last good one stays, greyed out. */
  restart() {
    const { tokens, labels, problem } = readSequence(this.input.value, this.length);
    this.problem.textContent = problem ?? "";
    this.input.ariaInvalid = this.shelf.inert = Boolean(problem);
    if (!problem) {
      // `history` holds, for each step or edit, a bookmark in each sort.
      Object.assign(this, { labels, history: [], sorts: this.agents.map((agent) => new Sort(agent, tokens)) });
    }
    this.pause();
  }

  shuffle() {
    this.input.value = shuffled(this.length).map((token) => this.labels[token]).join(" ");
    this.restart();
  }

  back() {
    for (const goBack of this.history.pop()) goBack();
    this.pause();
  }

  bookmarks() {
    return this.sorts.map((sort) => sort.bookmark());
  }

  /** Make a change to attention. The rest of a drag, or of a held key, `continues` one edit, and is undone with it. */
  edit(change, continues) {
    const [bookmarks, before] = [this.bookmarks(), this.sorts.map((sort) => sort.edited)];
    change();
    if (!continues) this.lastEdit = null;
    const isChanged = this.sorts.some((sort, at) => sort.edited !== before[at]); // a bar may be at its limit already
    if (isChanged && !this.history.includes(this.lastEdit)) this.history.push((this.lastEdit = bookmarks));
    this.pause();
  }

  advance() {
    this.history.push(this.bookmarks());
    for (const sort of this.sorts) if (sort.canStep) sort.step();
  }

  step() {
    this.advance();
    this.pause();
  }

  play() {
    if (this.timer !== null) return this.pause();
    const tick = () => {
      this.advance();
      if (this.canStep) this.show();
      else this.pause();
    };
    this.timer = setInterval(tick, PLAY_MILLISECONDS);
    tick();
  }

  pause() {
    clearInterval(this.timer);
    this.timer = null;
    this.show();
  }

  show() {
    if (!this.sorts) return;
    this.panels.forEach((panel, index) => panel.show(this.sorts[index], this.labels));
    // Not `disabled`, which would drop the keyboard's focus at the end of a sort.
    const canUndo = !this.shelf.inert && this.history.length > 0;
    const isOff = { shuffle: false, restart: !canUndo, back: !canUndo, step: !this.canStep, play: !this.canStep };
    for (const button of this.buttons) {
      button.ariaDisabled = isOff[button.name];
      if (button.name === "play") button.textContent = this.timer === null ? "Play" : "Pause";
    }
  }
}

function draw(element, data) {
  const root = element.attachShadow({ mode: "open" }); // keeps a notebook's or a site's styles out
  root.innerHTML = `<style>${STYLES}</style>${SKELETON}`;
  // Typing here must not set off the shortcuts of the page around it.
  element.dataset.lmSuppressShortcuts = "true";
  element.addEventListener("keydown", (event) => event.stopPropagation());
  new Explorer(root, data);
}
