// Runs a demur export on its check images: ./check MODEL.onnx
// Needs C++17, ONNX Runtime, libpng and nlohmann/json.
#include <onnxruntime_cxx_api.h>
#include <png.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

struct Image {
  int64_t height, width;
  std::vector<uint8_t> rgb;  // row by row, from the top, with no padding
};

struct Answer {
  std::vector<float> probabilities;
  float score;
  bool unknown;
};

Answer predict(Ort::Session& session, Image& image) {
  const int64_t shape[] = {1, image.height, image.width, 3};
  const char* input = "images";
  const char* names[] = {"probabilities", "score", "unknown"};
  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  auto pixels = Ort::Value::CreateTensor(memory, image.rgb.data(), image.rgb.size(), shape, 4);
  auto outputs = session.Run(Ort::RunOptions{}, &input, &pixels, 1, names, 3);
  const float* first = outputs[0].GetTensorData<float>();
  const size_t classes = outputs[0].GetTensorTypeAndShapeInfo().GetElementCount();
  return {{first, first + classes}, *outputs[1].GetTensorData<float>(),
          *outputs[2].GetTensorData<bool>()};
}

std::string from_base64(const std::string& text) {
  const std::string digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  unsigned value = 0, bits = 0;
  for (char digit : text.substr(0, text.find('='))) {
    value = value << 6 | digits.find(digit);
    if ((bits += 6) >= 8) bytes += static_cast<char>(value >> (bits -= 8));
  }
  return bytes;
}

// Put your own decoder here, so that the check covers it.
Image decode(const std::string& file) {
  png_image png{nullptr, PNG_IMAGE_VERSION};
  if (!png_image_begin_read_from_memory(&png, file.data(), file.size()))
    throw std::runtime_error(png.message);
  png.format = PNG_FORMAT_RGB;
  Image image{png.height, png.width, std::vector<uint8_t>(PNG_IMAGE_SIZE(png))};
  if (!png_image_finish_read(&png, nullptr, image.rgb.data(), 0, nullptr))
    throw std::runtime_error(png.message);
  return image;
}

int main(int count, char** arguments) try {
  if (count != 2) throw std::runtime_error("Usage: check MODEL.onnx");
  Ort::Env environment;
  environment.DisableTelemetryEvents();
  const std::filesystem::path path = arguments[1];
  Ort::Session session(environment, path.c_str(), Ort::SessionOptions{});
  const auto beside = nlohmann::json::parse(std::ifstream(path.string() + ".json"));
  auto is_near = [&](const char* name, float found, float expected) {
    return std::abs(found - expected) <= beside["tolerance"][name].get<float>();
  };

  int wrong = 0;
  for (const auto& check : beside["checks"]) {
    Image image = decode(from_base64(check["png"]));
    const auto [chances, score, unknown] = predict(session, image);
    bool is_right = is_near("score", score, check["score"]);
    for (size_t k = 0; k < chances.size(); ++k)
      is_right &= is_near("probabilities", chances[k], check["probabilities"].at(k));
    const auto best = std::max_element(chances.begin(), chances.end()) - chances.begin();
    const std::string label = unknown ? "unknown" : beside["classes"][best];
    std::cout << (is_right ? "right " : "WRONG ") << label << ' ' << score << ' ' << check["score"]
              << '\n';
    wrong += !is_right;
  }
  return wrong > 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
