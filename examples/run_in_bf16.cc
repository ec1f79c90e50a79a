// Converts an ONNX model to bf16, and runs it in ONNX Runtime with mezzo's provider. Its one input
// gets random numbers. Exits with 1 if the first output is more than 2% from the original's.
//
//   run_in_bf16 ORIGINAL.onnx CONVERTED.onnx

#include <mezzo/onnx.h>
#include <mezzo/session.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <iostream>
#include <random>
#include <span>
#include <vector>

namespace {

Ort::Value random_input(const Ort::Session& session) {
  std::vector<int64_t> shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  std::ranges::replace(shape, -1, 8);
  Ort::Value input = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(),
                                                     shape.data(), shape.size());
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  std::generate_n(input.GetTensorMutableData<float>(),
                  input.GetTensorTypeAndShapeInfo().GetElementCount(),
                  [&] { return normal(random); });
  return input;
}

std::vector<float> run(Ort::Session& session, const Ort::Value& input) {
  const std::string input_name = session.GetInputNames().at(0);
  const std::string output_name = session.GetOutputNames().at(0);
  const char* inputs = input_name.c_str();
  const char* outputs = output_name.c_str();
  const std::vector<Ort::Value> results = session.Run({}, &inputs, &input, 1, &outputs, 1);
  const auto* first = results[0].GetTensorData<float>();
  return {first, first + results[0].GetTensorTypeAndShapeInfo().GetElementCount()};
}

double relative_error(std::span<const float> expected, std::span<const float> actual) {
  double difference = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference = std::hypot(difference, expected[i] - actual[i]);
    norm = std::hypot(norm, expected[i]);
  }
  return difference / norm;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: run_in_bf16 ORIGINAL.onnx CONVERTED.onnx");
  mezzo::onnx::convert_file(argv[1], argv[2], {.dtype = mezzo::Dtype::bf16});

  Ort::Env environment;
  Ort::Session original(environment, argv[1], Ort::SessionOptions());
  Ort::Session converted = mezzo::onnx::session(environment, argv[2]);

  const Ort::Value input = random_input(original);
  const double error = relative_error(run(original, input), run(converted, input));
  std::cout << "error " << error << "\n";
  return error < 0.02 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 2;
}
