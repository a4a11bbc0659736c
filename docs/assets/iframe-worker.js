// Browsers refuse to start a Worker from a file: address, and the search needs one.
// There, this runs the worker's script in a hidden frame, and passes messages to and from it.

if (location.protocol === "file:") {
  window.Worker = class extends EventTarget {
    constructor(url) {
      super();
      const frame = document.documentElement.appendChild(document.createElement("iframe"));
      frame.style.display = "none";
      this.scope = frame.contentWindow;
      this.scope.postMessage = (data) => this.dispatchEvent(new MessageEvent("message", { data }));
      this.loaded = new Promise((onload) => {
        const script = Object.assign(frame.contentDocument.createElement("script"), { src: url, onload });
        frame.contentDocument.head.append(script);
      });
    }

    postMessage(data) {
      this.loaded.then(() => this.scope.dispatchEvent(new MessageEvent("message", { data })));
    }
  };
}
