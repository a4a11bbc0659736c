// One agent's panel in the explorer: its sequence, attention row, gaps, probabilities and choice.

const KEY_STEPS = {
  ArrowUp: 0.01, ArrowRight: 0.01, PageUp: 0.1, End: 1,
  ArrowDown: -0.01, ArrowLeft: -0.01, PageDown: -0.1, Home: -1,
};

/** Append an element. Its text is set as text, never as markup. */
function add(parent, tag, className = "", textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

const percent = (share) => `${100 * Math.min(Math.max(share, 0), 1)}%`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** A row of bars under a heading. Bars for pairs are inset by half a column, so that each lies between its items. */
function addBars(parent, className, heading, count) {
  const title = add(parent, "div", "heading", heading);
  const row = add(parent, "div", `row ${className}`);
  const cells = Array.from({ length: count }, () => {
    const cell = add(row, "div", "cell");
    const track = add(cell, "div", "track");
    return { cell, track, bar: add(track, "div", "bar"), value: add(cell, "div", "value") };
  });
  return { title, cells };
}

class Panel {
  /** `onEdit` is called after the user has changed an attention weight. */
  constructor(parent, agent, length, onEdit) {
    Object.assign(this, { agent, onEdit, dragging: false, ceilings: [] });
    this.element = add(parent, "section", "panel");
    this.element.style.setProperty("--length", length);
    add(this.element, "div", "name", agent.name);
    add(this.element, "div", "detail", agent.detail);
    this.progress = add(this.element, "div", "progress");

    const chart = add(add(this.element, "div", "scroller"), "div", "chart");
    const items = add(chart, "div", "row");
    this.items = Array.from({ length }, () => add(add(items, "div", "cell"), "div", "item"));
    this.heads = agent.qk.map(() => addBars(chart, "weights", "", length));
    this.heads.forEach(({ cells }, head) => cells.forEach(({ track }, at) => this.makeSlider(track, head, at)));
    const direction = agent.orientation > 0 ? "left minus right" : "right minus left";
    const ofHead = agent.qk.length > 1 ? ` in head ${agent.head}` : "";
    this.gaps = addBars(chart, "pairs gaps", `Attention gap${ofHead}: ${direction}`, agent.moves.length).cells;
    this.chances = addBars(chart, "pairs chances", "Probability of each swap", agent.moves.length).cells;

    const verdict = Object.assign(add(this.element, "div", "verdict"), { role: "status" });
    this.predicted = add(verdict, "div", "predicted");
    this.chosen = add(verdict, "div", "chosen");
    this.undo = add(this.element, "button", "undo", "Restore attention");
    this.undo.addEventListener("click", () => {
      this.sort.edited = null;
      this.heads[0].cells[0].track.focus(); // this button is about to be disabled
      onEdit();
    });
  }

  makeSlider(track, head, position) {
    Object.assign(track, { tabIndex: 0, role: "slider", ariaOrientation: "vertical", ariaValueMin: 0, ariaValueMax: 1 });
    const setWeight = (weight) => {
      this.sort.setWeight(head, position, weight);
      this.onEdit();
    };
    const follow = ({ clientY }) => {
      const { bottom, height } = track.getBoundingClientRect();
      setWeight(((bottom - clientY) / height) * this.ceilings[head]);
    };
    track.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      this.dragging = true;
      track.setPointerCapture(event.pointerId);
      follow(event);
    });
    track.addEventListener("pointermove", (event) => this.dragging && follow(event));
    track.addEventListener("lostpointercapture", () => {
      this.dragging = false;
      this.onEdit();
    });
    track.addEventListener("keydown", (event) => {
      if (!(event.key in KEY_STEPS)) return;
      event.preventDefault();
      setWeight(this.sort.rows[head][position] + KEY_STEPS[event.key]);
    });
  }

  show(sort, labels) {
    this.sort = sort;
    const { tokens, logits, gaps } = sort;
    const names = tokens.map((token) => labels[token]);
    const action = argmax(logits);
    const finished = isSorted(tokens);
    const largest = gaps.flatMap((gap, pair) => (gap === Math.max(...gaps) && !finished ? [pair] : []));

    this.element.dataset.action = action;
    this.items.forEach((item, at) => {
      item.textContent = item.title = names[at];
      item.classList.toggle("marked", !finished && this.agent.swaps[action].includes(at));
    });
    this.showAttention(names);
    this.showGaps(gaps, largest);
    softmax(logits).forEach((chance, swap) => {
      const { cell, bar, value } = this.chances[swap];
      cell.classList.toggle("marked", !finished && swap === action);
      bar.style.height = percent(chance);
      value.textContent = `${Math.round(100 * chance)}%`;
    });
    this.showVerdict(names, action, largest);
    this.undo.disabled = sort.edited === null;
  }

  showAttention(names) {
    const { rows, ownRows } = this.sort;
    this.heads.forEach(({ title, cells }, head) => {
      // The scale leaves room to drag a bar up, and holds still during a drag.
      const needed = Math.max(1.4 * Math.max(...ownRows[head]), Math.max(...rows[head]));
      if (!this.dragging) this.ceilings[head] = Math.min(1, Math.ceil(20 * needed) / 20);
      const ofHead = this.heads.length > 1 ? `, head ${head}` : "";
      title.textContent = `Last attention row${ofHead} (scale 0 to ${this.ceilings[head]})`;
      cells.forEach(({ track, bar, value }, at) => {
        bar.style.height = percent(rows[head][at] / this.ceilings[head]);
        value.textContent = rows[head][at].toFixed(2);
        track.ariaLabel = `${this.agent.name}${ofHead}: attention on ${names[at]}`;
        track.ariaValueNow = rows[head][at];
        track.ariaValueText = track.title = rows[head][at].toPrecision(3);
      });
    });
  }

  showGaps(gaps, largest) {
    const reach = 2 * (Math.max(...gaps.map(Math.abs)) || 1);
    gaps.forEach((gap, pair) => {
      const { cell, bar, value } = this.gaps[pair];
      cell.classList.toggle("marked", largest.includes(pair));
      cell.title = gap.toPrecision(3);
      bar.style.height = percent(Math.abs(gap) / reach);
      bar.style.bottom = percent(0.5 + Math.min(gap, 0) / reach);
      value.textContent = gap.toFixed(2).replace("-0.00", "0.00");
    });
  }

  showVerdict(names, action, largest) {
    const { tokens, steps, looping, ownAction } = this.sort;
    const swaps = counted(steps.length - 1, "swap");
    const pair = (swap) => this.agent.swaps[swap].map((at) => names[at]).join(" and ");
    if (isSorted(tokens)) {
      this.progress.textContent = `Sorted after ${swaps}`;
      this.predicted.textContent = this.chosen.textContent = "";
      return;
    }
    this.progress.textContent = looping ? `Stuck in a loop after ${swaps}` : `After ${swaps}`;
    const prediction = largest.length === 1 ? `predicts ${pair(largest[0])}` : `is tied between ${largest.length} pairs`;
    this.predicted.textContent = `The largest gap ${prediction}.`;
    const agreement = largest.length > 1 ? "" : largest[0] === action ? ", as predicted" : " instead";
    const [left, right] = this.agent.swaps[action];
    const merit = tokens[left] > tokens[right] ? "a correct swap" : "a wrong swap";
    const before = action === ownAction ? "" : ` Before your edit it chose ${pair(ownAction)}.`;
    this.chosen.textContent = `The agent swaps ${pair(action)}${agreement}: ${merit}.${before}`;
  }
}
