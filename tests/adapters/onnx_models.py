"""Small ONNX models, written to the working directory."""

from pathlib import Path

HEADER = '<ir_version: 8, opset_import: ["" : 17]>\n'
PLAIN = "model (float[N, 4] x) => (float[N, 4] y) { [relu] a = Relu(x)  [softmax] y = Softmax(a) }"
LOOP = """
model (float[4, 4] x, int64 n, bool c) => (float[4, 4] y) {
    [relu] a = Relu(x)
    [loop] y = Loop(n, c, a) <body = turn (int64 i, bool go, float[4, 4] v) => (bool again, float[4, 4] w) {
        [identity] again = Identity(go)
        [if] w = If(go) <
            then_branch = yes () => (float[4, 4] p) { [matmul] p = MatMul(v, v) },
            else_branch = no () => (float[4, 4] q) { [neg] q = Neg(v) }
        >
    }>
}
"""


def chain(length):
    """A model of that many nodes, which the optimizer cannot merge."""
    nodes = " ".join(f"[n{index}] v{index + 1} = Sin(v{index})" for index in range(length))
    return f"model (float[4] v0) => (float[4] v{length}) {{ {nodes} }}"


def save(name, text):
    import onnx.parser

    Path(name).write_bytes(onnx.parser.parse_model(HEADER + text).SerializeToString())
    return name


def minilm():
    """The path of all-MiniLM-L6-v2, from the hub."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
