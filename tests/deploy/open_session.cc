// Opens a model as `mezzo::onnx::session` does, in a runtime of the caller's choice and with one
// entry in its options. Prints the first number that the model gives for an input "x" of 64 ones.
//
//   open_session RUNTIME.so MODEL.onnx KEY VALUE

#define ORT_API_MANUAL_INIT
#include <algorithm>
#include <array>
#include <iostream>

#include "mezzo/session.h"
#include "tune/run/runtime.h"

int main(int argc, char** argv) try {
  if (argc != 5) throw std::invalid_argument("usage: open_session RUNTIME.so MODEL.onnx KEY VALUE");
  const mezzo::onnx::Runtime runtime = mezzo::onnx::load_runtime(argv[1]);
  Ort::InitApi(runtime.api);
  Ort::SessionOptions options;
  options.AddConfigEntry(argv[3], argv[4]);
  Ort::Session session(mezzo::onnx::detail::create_session(*runtime.base, *runtime.environment,
                                                           argv[2], *options, nullptr));
  const std::array<std::int64_t, 2> shape = {1, 64};
  Ort::Value x = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(), shape.data(),
                                                 shape.size());
  std::fill_n(x.GetTensorMutableData<float>(), shape[1], 1.0F);
  const char* input = "x";
  const char* output = "y";
  std::cout << *session.Run({}, &input, &x, 1, &output, 1).front().GetTensorData<float>() << "\n";
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 2;
}
