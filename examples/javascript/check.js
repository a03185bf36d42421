// Runs an export's check images through predict.js: node check.js MODEL.onnx
import { readFileSync } from "node:fs";
import { PNG } from "pngjs";
import { load } from "./predict.js";

const path = process.argv[2];
const { classes, tolerance, checks } = JSON.parse(readFileSync(`${path}.json`, "utf8"));
const predict = await load(readFileSync(path), classes);

for (const check of checks) {
  const found = await predict(PNG.sync.read(Buffer.from(check.png, "base64")));
  const isRight =
    Math.abs(found.score - check.score) <= tolerance.score &&
    check.probabilities.every(
      (expected, k) => Math.abs(found.probabilities[k] - expected) <= tolerance.probabilities,
    );
  console.log(isRight ? "right" : "WRONG", found.label ?? "no label", found.score, check.score);
  if (!isRight) process.exitCode = 1;
}
