#include "report/document.h"

#include <format>

#include "core/files.h"
#include "core/text.h"
#include "mezzo/error.h"
#include "report/html/onnx_page.h"
#include "report/json.h"

namespace mezzo::onnx {
namespace {

std::string extension_of(const std::filesystem::path& path) {
  return lowercase(path.extension().string());
}

}  // namespace

void require_report_extension(const std::filesystem::path& path) {
  const std::string extension = extension_of(path);
  if (extension == ".json" || extension == ".html" || extension == ".htm") return;
  throw InputError(
      std::format(R"(a report's name ends in .json or .html, but got "{}")", path.string()));
}

std::string report_document(const Report& report, const std::filesystem::path& path) {
  require_report_extension(path);
  return extension_of(path) == ".json" ? report_to_json(report) : report_to_html(report);
}

bool Report::passed() const {
  if (!verification || !verification->tolerance) return true;
  return verification->error <= *verification->tolerance;
}

void Report::save(const std::filesystem::path& path) const {
  write_file_atomically(path, report_document(*this, path));
}

Report Report::load(const std::filesystem::path& path) {
  return report_from_json(read_file(path), path.string());
}

}  // namespace mezzo::onnx
