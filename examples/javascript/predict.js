// A demur export in onnxruntime-web, in a browser or in Node.js.
import * as ort from "onnxruntime-web";

/** `model` is the ONNX file's address or bytes, and `classes` are in the JSON file beside it. */
export async function load(model, classes) {
  const session = await ort.InferenceSession.create(model);

  /** Takes an image of any size as RGBA bytes, such as a canvas's ImageData. */
  return async function predict({ data, width, height }) {
    const rgb = Uint8Array.from(data).filter((_, index) => index % 4 !== 3);
    const images = new ort.Tensor("uint8", rgb, [1, height, width, 3]);
    const outputs = await session.run({ images });
    const probabilities = Array.from(outputs.probabilities.data);
    const bestGuess = classes[probabilities.indexOf(Math.max(...probabilities))];
    const isAnswered = !outputs.unknown.data[0] && !outputs.unsure?.data[0];
    const score = outputs.score.data[0];
    return { label: isAnswered ? bestGuess : null, bestGuess, probabilities, score };
  };
}
