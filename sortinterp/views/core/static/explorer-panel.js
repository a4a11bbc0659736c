// One agent's panel in the explorer: its sequence, attention row, gaps, probabilities and choice.

const KEY_STEPS = {
  ArrowUp: 0.01, ArrowRight: 0.01, PageUp: 0.1, End: 1,
  ArrowDown: -0.01, ArrowLeft: -0.01, PageDown: -0.1, Home: -1,
};
const MOST_MOVES_SHOWN = 16; // of more than this, half as many are shown: the likeliest, and that of the largest gap
const MOST_LOOP_STATES = 6;
const BLANK = "?";

/** Append an element. Its text is set as text, never as markup. */
function add(parent, tag, className = "", textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

const percent = (share) => `${100 * Math.min(Math.max(share, 0), 1)}%`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** A row of bars under a heading. Each has a number, and a label that shows unless the bar stands under its items. */
function addBars(parent, className, count) {
  const title = add(parent, "div", "heading");
  const row = add(parent, "div", `row ${className}`);
  const cells = Array.from({ length: count }, () => {
    const cell = add(row, "div", "cell");
    const track = add(cell, "div", "track");
    const bar = add(track, "div", "bar");
    return { cell, track, bar, value: add(cell, "div", "value"), label: add(cell, "div", "label") };
  });
  return { title, row, cells };
}

function addItems(parent, className, count) {
  const row = add(parent, "div", "row");
  return Array.from({ length: count }, () => add(add(row, "div", "cell"), "div", className));
}

class Panel {
  /** `edit(change, continues)` is called to change attention, and redraws. */
  constructor(parent, agent, length, edit) {
    const { task } = agent;
    Object.assign(this, { agent, task, length, edit, dragged: null, ceilings: [] });
    this.element = add(parent, "section", "panel");
    add(this.element, "div", "name", agent.name);
    add(this.element, "div", "detail", agent.detail);
    const buttons = add(add(this.element, "div"), "div", "buttons");
    for (const words of ["Back", "Step", "Play"]) add(buttons, "button", "", words).name = words.toLowerCase();
    this.progress = add(this.element, "div", "progress");
    const choice = Object.assign(add(this.element, "div", "verdict choice"), { role: "status" });
    this.predicted = add(choice, "div", "predicted");
    this.chosen = add(choice, "div", "chosen");

    const chart = (this.chart = add(this.element, "div", "chart"));
    this.items = addItems(chart, "item", length);
    if (task.isNoisy) add(chart, "div", "heading", `What the agent sees${task.hidden ? ` (${BLANK} is hidden)` : ""}`);
    this.seen = task.isNoisy ? addItems(chart, "seen", length) : [];
    this.heads = agent.qk.map(() => addBars(chart, "weights", length));
    this.heads.forEach(({ cells }, head) => cells.forEach(({ track }, at) => this.makeSlider(track, head, at)));
    if (task.swaps) {
      this.gaps = addBars(chart, "moves gaps", 0);
      const ofHead = agent.qk.length > 1 ? ` in head ${agent.head}` : "";
      this.gaps.title.textContent = `Attention gap${ofHead}: ${agent.orientation > 0 ? "left minus right" : "right minus left"}`;
    }
    this.chances = addBars(chart, "moves chances", 0);

    const verdict = add(this.element, "div", "verdict");
    add(verdict, "div", "rule", agent.rule ? `Rule: ${agent.rule}.` : "");
    this.loop = add(verdict, "div", "loop");
    this.undo = add(this.element, "button", "undo", "Restore attention");
    this.undo.addEventListener("click", () => edit(() => (this.sort.edited = null)));
    new ResizeObserver(([{ contentRect }]) => {
      if (contentRect.width === this.room || contentRect.width === 0) return;
      this.room = contentRect.width;
      requestAnimationFrame(() => this.sort && this.show(this.sort, this.labels));
    }).observe(chart);
  }

  makeSlider(track, head, position) {
    Object.assign(track, { tabIndex: 0, role: "slider", ariaOrientation: "vertical", ariaValueMin: 0, ariaValueMax: 1 });
    const setWeight = (weight, continues) => this.edit(() => this.sort.setWeight(head, position, weight), continues);
    const follow = ({ clientY }, continues) => {
      const { bottom, height } = this.dragged ?? track.getBoundingClientRect();
      setWeight(((bottom - clientY) / height) * this.ceilings[head], continues);
    };
    // Only a mouse drags. A finger or a pen that moves is scrolling, and sets a weight by a tap.
    let isTouched = false;
    track.addEventListener("pointerdown", (event) => {
      isTouched = event.pointerType !== "mouse";
      if (isTouched || event.button !== 0) return;
      this.dragged = track.getBoundingClientRect(); // kept, since longer words above may move the bar
      track.setPointerCapture(event.pointerId);
      follow(event, false);
    });
    track.addEventListener("click", (event) => isTouched && follow(event, false));
    track.addEventListener("pointermove", (event) => this.dragged && follow(event, true));
    track.addEventListener("lostpointercapture", () => {
      this.dragged = null;
      this.show(this.sort, this.labels);
    });
    track.addEventListener("keydown", (event) => {
      if (!(event.key in KEY_STEPS)) return;
      const { top, bottom } = track.getBoundingClientRect();
      if (bottom <= 0 || top >= innerHeight) return track.blur(); // the observer below misses a visit within one frame
      event.preventDefault();
      setWeight(this.sort.rows[head][position] + KEY_STEPS[event.key], event.repeat);
    });
    // Once a bar has left the screen, these keys must scroll again.
    new IntersectionObserver((seen) => seen.at(-1).isIntersecting || track.blur()).observe(track);
  }

  /** Fit all the items into the panel: in smaller type if need be, and then on several lines. */
  arrange() {
    const { length, task, chart } = this;
    const room = (this.room ??= chart.clientWidth || 310);
    const letters = Math.max(...this.labels.map((label) => label.length));
    const lines = Math.ceil(length / Math.max(1, Math.floor(room / Math.max(7 * letters + 3, 17))));
    const columns = Math.ceil(length / lines);
    const joinsNeighbours = task.swaps?.every(([left, right], action) => left === action && right === action + 1);
    this.isAligned = lines === 1 && joinsNeighbours && task.moves.length === length - 1;
    chart.style.setProperty("--columns", columns);
    chart.style.setProperty("--move-width", `${Math.max(46, task.swaps ? 14 * letters + 16 : 0)}px`);
    chart.classList.toggle("tight", room / columns < Math.max(11 * letters + 10, 34));
    chart.classList.toggle("turned", room / columns < 34);
    chart.classList.toggle("wrapped", lines > 1);
    chart.classList.toggle("aligned", this.isAligned);
  }

  show(sort, labels) {
    Object.assign(this, { sort, labels });
    const { logits, gaps, now } = sort;
    const names = now.tokens.map((token) => labels[token]);
    const seenNames = now.seen.map((token) => labels[token] ?? BLANK);
    const action = argmax(logits);
    const finished = isSorted(now.tokens);
    const widest = Math.max(...gaps);
    const largest = gaps.flatMap((gap, swap) => (gap === widest && !finished ? [swap] : []));

    this.arrange();
    this.element.dataset.action = action;
    this.items.forEach((item, at) => {
      item.textContent = names[at];
      item.classList.toggle("marked", !finished && this.task.moves[action][at] !== at);
    });
    this.seen.forEach((item, at) => {
      item.textContent = seenNames[at];
      item.classList.toggle("marked", now.seen[at] !== now.tokens[at]);
    });
    this.showAttention(seenNames);
    this.showMoves(names, softmax(logits), gaps, finished ? -1 : action, largest);
    this.showVerdict(names, action, largest);
    this.showLoop();
    this.undo.ariaDisabled = sort.edited === null;
  }

  showAttention(names) {
    const { rows, ownRows } = this.sort;
    this.heads.forEach(({ title, cells }, head) => {
      // The scale leaves room to drag a bar up, and holds still during a drag.
      const needed = Math.max(1.4 * Math.max(...ownRows[head]), Math.max(...rows[head]));
      if (!this.dragged) this.ceilings[head] = Math.min(1, Math.ceil(20 * needed) / 20);
      const ofHead = this.heads.length > 1 ? `, head ${head}` : "";
      title.textContent = `Last attention row${ofHead} (scale 0 to ${this.ceilings[head]})`;
      cells.forEach(({ track, bar, value, label }, at) => {
        bar.style.height = percent(rows[head][at] / this.ceilings[head]);
        value.textContent = rows[head][at].toFixed(2);
        label.textContent = names[at];
        track.ariaLabel = `${this.agent.name}${ofHead}: attention on ${names[at]}`;
        track.ariaValueNow = rows[head][at];
        track.ariaValueText = track.title = rows[head][at].toPrecision(3);
      });
    });
  }

  showMoves(items, chances, gaps, action, largest) {
    const { noun, names, swaps } = this.task;
    const isAll = this.isAligned || chances.length <= MOST_MOVES_SHOWN;
    const byChance = [...chances.keys()].sort((a, b) => chances[b] - chances[a]);
    const likeliest = byChance.slice(0, MOST_MOVES_SHOWN / 2);
    const lacksLargest = !isAll && largest.length > 0 && !largest.some((swap) => likeliest.includes(swap));
    if (lacksLargest) likeliest[likeliest.length - 1] = largest[0];
    const shown = isAll ? [...chances.keys()] : likeliest.sort((a, b) => a - b);
    const fill = (bars, draw) => {
      const { cells } = addBars(document.createElement("div"), "", shown.length);
      cells.forEach((cell, at) => {
        cell.label.textContent = swaps?.[shown[at]].map((place) => items[place]).join(", ") ?? names[shown[at]];
        draw(cell, shown[at]);
      });
      bars.row.replaceChildren(...cells.map(({ cell }) => cell));
    };

    const which = isAll ? `each ${noun}` : `the ${shown.length - lacksLargest} likeliest ${noun}s`;
    this.chances.title.textContent = `Probability of ${which}${lacksLargest ? ", and of that at the largest gap" : ""}`;
    fill(this.chances, ({ cell, bar, value }, move) => {
      cell.classList.toggle("marked", move === action);
      bar.style.height = percent(chances[move]);
      value.textContent = `${Math.round(100 * chances[move])}%`;
    });
    if (!this.gaps) return;
    const reach = 2 * (Math.max(...gaps.map(Math.abs)) || 1);
    fill(this.gaps, ({ cell, bar, value }, swap) => {
      cell.classList.toggle("marked", largest.includes(swap));
      cell.title = gaps[swap].toPrecision(3);
      bar.style.height = percent(Math.abs(gaps[swap]) / reach);
      bar.style.bottom = percent(0.5 + Math.min(gaps[swap], 0) / reach);
      value.textContent = gaps[swap].toFixed(2).replace("-0.00", "0.00");
    });
  }

  showVerdict(names, action, largest) {
    const { now, steps, looping, ownAction } = this.sort;
    const { noun, swaps } = this.task;
    const made = counted(steps.length - 1, noun);
    const words = (move) => swaps?.[move].map((at) => names[at]).join(" and ") ?? this.task.names[move];
    this.progress.classList.toggle("stuck", now.loop?.before === 0);
    this.predicted.textContent = this.chosen.textContent = "";
    if (isSorted(now.tokens)) {
      this.progress.textContent = `Sorted after ${made}`;
      return;
    }
    const when = steps.length === 1 ? "at the start" : `after ${made}`;
    const state = looping ? `stuck in a loop ${when}` : now.loop?.before === 0 ? `in a loop ${when}` : when;
    this.progress.textContent = state[0].toUpperCase() + state.slice(1);
    const prediction = largest.length === 1 ? `predicts ${words(largest[0])}` : `is tied between ${largest.length} pairs`;
    if (swaps) this.predicted.textContent = `The largest gap ${prediction}.`;
    const agreement = largest.length !== 1 ? "" : largest[0] === action ? ", as predicted" : " instead";
    const merit = `a ${this.task.isCorrect(now.tokens, action) ? "correct" : "wrong"} ${noun}`;
    const before = action === ownAction ? "" : ` Before your edit it chose ${words(ownAction)}.`;
    this.chosen.textContent = `The agent ${swaps ? "swaps" : "chooses"} ${words(action)}${agreement}: ${merit}.${before}`;
  }

  showLoop() {
    const { loop } = this.sort.now;
    this.loop.replaceChildren();
    if (!loop) return;
    const when = loop.before ? `after ${counted(loop.before, `more ${this.task.noun}`)} ` : "";
    add(this.loop, "div", "", `Left to itself it never sorts: ${when}it goes round these ${loop.states.length} states.`);
    for (const state of loop.states.slice(0, MOST_LOOP_STATES)) {
      add(this.loop, "div", "state", state.map((token) => this.labels[token]).join(" "));
    }
    if (loop.states.length > MOST_LOOP_STATES) add(this.loop, "div", "", `and ${loop.states.length - MOST_LOOP_STATES} more`);
  }
}
