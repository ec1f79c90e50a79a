#include "provider/ops/onednn.h"

#include <dlfcn.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace mezzo::provider {
namespace {

using kernels::Tile;

template <class T>
using Owned = std::unique_ptr<T, dnnl_status_t (*)(T*)>;

template <class Function>
Function* find(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

void* open_library() {
  // The first is the copy in a wheel.
  for (const char* name : {"libdnnl-mezzo.so.3", "libdnnl.so.3"}) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  throw std::runtime_error("oneDNN 3 (libdnnl.so.3) was not found");
}

struct Library {
  void* handle = open_library();

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a member's name.
#define MEZZO_FUNCTION(name) \
  decltype(&dnnl_##name) name = find<decltype(dnnl_##name)>(handle, "dnnl_" #name)
  MEZZO_FUNCTION(engine_create);
  MEZZO_FUNCTION(engine_destroy);
  MEZZO_FUNCTION(matmul_primitive_desc_create);
  MEZZO_FUNCTION(memory_create);
  MEZZO_FUNCTION(memory_desc_create_with_strides);
  MEZZO_FUNCTION(memory_desc_create_with_tag);
  MEZZO_FUNCTION(memory_desc_destroy);
  MEZZO_FUNCTION(memory_desc_get_size);
  MEZZO_FUNCTION(memory_destroy);
  MEZZO_FUNCTION(primitive_attr_create);
  MEZZO_FUNCTION(primitive_attr_destroy);
  MEZZO_FUNCTION(primitive_attr_set_scratchpad_mode);
  MEZZO_FUNCTION(primitive_create);
  MEZZO_FUNCTION(primitive_desc_destroy);
  MEZZO_FUNCTION(primitive_desc_query);
  MEZZO_FUNCTION(primitive_desc_query_md);
  MEZZO_FUNCTION(primitive_destroy);
  MEZZO_FUNCTION(primitive_execute);
  MEZZO_FUNCTION(memory_set_data_handle);
  MEZZO_FUNCTION(stream_create);
  MEZZO_FUNCTION(stream_destroy);
#undef MEZZO_FUNCTION
  // NOLINTEND(bugprone-macro-parentheses)
};

void check(dnnl_status_t status) {
  if (status == dnnl_out_of_memory) throw std::bad_alloc();
  if (status != dnnl_success) {
    throw std::runtime_error("oneDNN failed with status " + std::to_string(status));
  }
}

template <class T>
Owned<T> make(dnnl_status_t (*destroy)(T*), const auto& create, auto... arguments) {
  T* made = nullptr;
  check(create(&made, arguments...));
  return {made, destroy};
}

struct OpenMp {
  explicit OpenMp(void* library)
      : threads(find<int()>(library, "omp_get_max_threads")),
        set_threads(find<void(int)>(library, "omp_set_num_threads")) {}

  int (*threads)();
  void (*set_threads)(int);
};

// The setting belongs to the calling thread, which may be the user's own.
class OneThread {
 public:
  explicit OneThread(const OpenMp& openmp)
      : openmp_(openmp), before_(openmp.threads == nullptr ? 1 : openmp.threads()) {
    if (before_ != 1) openmp_.set_threads(1);
  }
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
  ~OneThread() {
    if (before_ != 1) openmp_.set_threads(before_);
  }

 private:
  const OpenMp& openmp_;
  int before_;
};

// What one thread needs to run a primitive. Making it takes as long as a small tile does.
struct Launch {
  std::array<Owned<dnnl_memory>, 4> operands;  // Left, right, sums and scratchpad.
  Owned<dnnl_stream> stream;
  std::size_t scratchpad_bytes = 0;
};

struct Primitive {
  Owned<dnnl_primitive_desc> description;
  Owned<dnnl_primitive> code;
  std::mutex mutex;
  std::vector<Launch> idle;
};

using Key = std::array<dnnl_dim_t, 4>;  // Rows, columns, depth, and the pitch of the left operand.

struct Entry {
  std::shared_ptr<Primitive> primitive;  // Null if there is no fast one.
  std::uint64_t used = 0;
};

}  // namespace

struct OneDnn::State {
  explicit State(Dtype operands) : type(operands == Dtype::bf16 ? dnnl_bf16 : dnnl_f32) {}

  [[nodiscard]] Owned<dnnl_memory_desc> matrix(dnnl_data_type_t element, dnnl_dim_t rows,
                                               dnnl_dim_t columns, dnnl_dim_t pitch) const {
    const dnnl_dims_t sizes = {rows, columns};
    const dnnl_dims_t strides = {pitch, 1};
    return make(dnnl.memory_desc_destroy, dnnl.memory_desc_create_with_strides, 2, &sizes[0],
                element, &strides[0]);
  }

  [[nodiscard]] std::shared_ptr<Primitive> create(const Key& key) const {
    const auto [rows, columns, depth, pitch] = key;
    const dnnl_dims_t sizes = {depth, columns};
    const auto right = make(dnnl.memory_desc_destroy, dnnl.memory_desc_create_with_tag, 2,
                            &sizes[0], type, dnnl_BA16a64b2a);
    const auto attributes = make(dnnl.primitive_attr_destroy, dnnl.primitive_attr_create);
    // With the library's own, a primitive could not run on two threads at once.
    check(dnnl.primitive_attr_set_scratchpad_mode(attributes.get(), dnnl_scratchpad_mode_user));
    dnnl_primitive_desc_t made = nullptr;
    const dnnl_status_t status = dnnl.matmul_primitive_desc_create(
        &made, engine.get(), matrix(type, rows, depth, pitch).get(), right.get(), nullptr,
        matrix(dnnl_f32, rows, columns, columns).get(), attributes.get());
    if (status == dnnl_unimplemented) return nullptr;
    check(status);
    Owned<dnnl_primitive_desc> description(made, dnnl.primitive_desc_destroy);
    const char* name = nullptr;
    check(dnnl.primitive_desc_query(made, dnnl_query_impl_info_str, 0, static_cast<void*>(&name)));
    if (type == dnnl_bf16 && std::string_view(name).starts_with("ref")) return nullptr;
    return std::make_shared<Primitive>(std::move(description),
                                       make(dnnl.primitive_destroy, dnnl.primitive_create, made));
  }

  std::shared_ptr<Primitive> primitive_for(const Key& key) {
    std::unique_lock lock(mutex);
    if (const auto found = cache.find(key); found != cache.end()) {
      found->second.used = ++clock;
      return found->second.primitive;
    }
    lock.unlock();
    auto primitive = create(key);
    lock.lock();
    // Another thread may have made the same one meanwhile.
    cache[key] = {.primitive = primitive, .used = ++clock};
    if (cache.size() > kMostPrimitives) {
      cache.erase(std::ranges::min_element(cache, {}, [](auto& pair) { return pair.second.used; }));
    }
    return primitive;
  }

  [[nodiscard]] Launch take_launch(Primitive& primitive) const {
    if (const std::scoped_lock lock(primitive.mutex); !primitive.idle.empty()) {
      Launch launch = std::move(primitive.idle.back());
      primitive.idle.pop_back();
      return launch;
    }
    const auto layout = [&](dnnl_query_t what) {
      return dnnl.primitive_desc_query_md(primitive.description.get(), what, 0);
    };
    const auto memory = [&](dnnl_query_t what) {
      return make(dnnl.memory_destroy, dnnl.memory_create, layout(what), engine.get(), nullptr);
    };
    return {.operands = {memory(dnnl_query_src_md), memory(dnnl_query_weights_md),
                         memory(dnnl_query_dst_md), memory(dnnl_query_scratchpad_md)},
            .stream = make(dnnl.stream_destroy, dnnl.stream_create, engine.get(),
                           dnnl_stream_default_flags),
            .scratchpad_bytes = dnnl.memory_desc_get_size(layout(dnnl_query_scratchpad_md))};
  }

  void execute(Primitive& primitive, const Tile& tile) const {
    constexpr std::array kRoles = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                                   DNNL_ARG_SCRATCHPAD};
    Launch launch = take_launch(primitive);
    kernels::Scratch scratch;
    const std::array<const void*, 4> data = {
        tile.left, tile.right, tile.sums,
        scratch.floats(kernels::divide_up(launch.scratchpad_bytes, 4))};
    const int count = launch.scratchpad_bytes > 0 ? 4 : 3;
    std::array<dnnl_exec_arg_t, 4> arguments = {};
    for (int i = 0; i < count; ++i) {
      arguments[i] = {.arg = kRoles[i], .memory = launch.operands[i].get()};
      check(dnnl.memory_set_data_handle(arguments[i].memory, const_cast<void*>(data[i])));
    }
    check(
        dnnl.primitive_execute(primitive.code.get(), launch.stream.get(), count, arguments.data()));
    const std::scoped_lock lock(primitive.mutex);
    primitive.idle.push_back(std::move(launch));
  }

  dnnl_data_type_t type;
  Library dnnl;
  // The library's calls reach the process's OpenMP, if it had one in view, or else its own.
  OpenMp shared_openmp{RTLD_DEFAULT};
  OpenMp own_openmp{dnnl.handle};
  Owned<dnnl_engine> engine = make(dnnl.engine_destroy, dnnl.engine_create, dnnl_cpu, 0);
  std::mutex mutex;
  std::map<Key, Entry> cache;
  std::uint64_t clock = 0;
};

OneDnn::OneDnn(Dtype operands) : state_(std::make_unique<State>(operands)) {}

OneDnn::~OneDnn() = default;

bool OneDnn::multiply(const Tile& tile) {
  if (tile.rows == 0 || tile.columns == 0 || tile.depth == 0) return false;
  const OneThread shared(state_->shared_openmp);
  const OneThread own(state_->own_openmp);
  const auto dim = [](std::size_t size) { return static_cast<dnnl_dim_t>(size); };
  const auto primitive =
      state_->primitive_for({dim(tile.rows), dim(kernels::padded_columns(tile.columns)),
                             dim(tile.depth), dim(std::max(tile.left_pitch, tile.depth))});
  if (primitive) state_->execute(*primitive, tile);
  return primitive != nullptr;
}

std::size_t OneDnn::cached_primitives() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->cache.size();
}

namespace {

bool has_bf16_instructions() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// On small integers, whose sums are exact in any order. No size is a whole number of blocks.
void require_agreement(OneDnn& library) {
  constexpr std::size_t kRows = 37;
  constexpr std::size_t kColumns = 150;
  constexpr std::size_t kDepth = 75;
  std::vector<std::uint16_t> numbers(kDepth * kColumns);
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = std::bit_cast<std::uint32_t>(static_cast<float>(i * i % 23) - 11) >> 16;
  }
  std::vector<std::uint16_t> right(kernels::packed_size(kDepth, kColumns));
  kernels::pack(
      {.data = numbers.data(), .dtype = Dtype::bf16, .row_stride = kColumns, .column_stride = 1},
      kDepth, kColumns, right.data());
  std::vector<float> expected(kRows * kernels::padded_columns(kColumns));
  std::vector<float> actual = expected;
  Tile tile = {.left = numbers.data(),
               .left_pitch = kColumns,
               .right = right.data(),
               .rows = kRows,
               .columns = kColumns,
               .depth = kDepth,
               .sums = expected.data()};
  kernels::multiply_widening(tile);
  tile.sums = actual.data();
  if (!library.multiply(tile)) throw std::runtime_error("oneDNN offers no fast bf16 kernel");
  if (actual != expected) throw std::runtime_error("oneDNN got a test product wrong");
}

NativeMultiply find_native_multiply() {
  if (!has_bf16_instructions()) return {};
  try {
    auto library = std::make_unique<OneDnn>(Dtype::bf16);
    require_agreement(*library);
    return {.library = library.release()};  // Sessions may outlive the static objects.
  } catch (const std::runtime_error& error) {
    return {.problem = error.what()};
  }
}

}  // namespace

const NativeMultiply& native_multiply() {
  static const NativeMultiply found = find_native_multiply();
  return found;
}

}  // namespace mezzo::provider
