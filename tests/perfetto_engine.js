// Perfetto's own trace processor, as its UI ships it, with its RPC stream on stdin and stdout.
// Argument: the directory that holds engine_bundle.js and trace_processor.wasm.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const read = (name) => fs.readFileSync(path.join(process.argv[2], path.basename(name)));

// The engine expects to be a browser's worker.
const worker = {
  TextDecoder, TextEncoder, URL, Uint8Array, clearTimeout, crypto, performance, setTimeout,
  console: new console.Console(process.stderr),
  location: { href: "file:///engine_bundle.js" },
  WorkerGlobalScope: class {},
  XMLHttpRequest: class {
    open(method, url) { this.url = url; }
    send() { Object.assign(this, { status: 200, response: read(this.url) }); }
  },
};
worker.self = worker;
vm.runInNewContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (bytes) => process.stdout.write(bytes) };
worker.onmessage({ data: port });
setImmediate(() => process.stdin.on("data", (data) => port.onmessage({ data })));
