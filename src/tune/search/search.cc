#include "tune/search/search.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace mezzo::onnx {
namespace {

constexpr int kRunsForWholePlans = 7;
constexpr int kRoundsOfSuspects = 4;

// Less than this share of the work is not worth a run.
constexpr double kNegligible = 0.002;

double squared(double error) { return error < 1e6 ? error * error : 1e12; }

struct Block {
  std::vector<std::size_t> units;
  double share = 0;
  double work = 0;
  bool moved = false;
};

class Search {
 public:
  Search(std::span<const Unit> units, double tolerance, int runs, const Trials& trials)
      : units_(units), tolerance_(tolerance), runs_(runs), trials_(trials) {
    double products = 0;
    double others = 0;
    for (const Unit& unit : units) (unit.product ? products : others) += unit.work;
    // A node that is no product still costs its memory traffic, but never more than the products.
    const double weight = products > 0 && others > 0 ? std::min(64.0, 0.1 * products / others) : 1;
    for (const Unit& unit : units)
      work_.push_back(std::max(unit.work * (unit.product ? 1 : weight), 1e-9));
    negligible_ = kNegligible * (products + (weight * others));
  }

  void run(double error) {
    start(squared(error));
    while (runs_ >= kRunsForWholePlans + 2 && halve()) {
    }
    choose();
    std::vector<std::size_t> order;
    std::size_t moved = 0;
    for (const Block& block : blocks_) {
      order.insert(order.end(), block.units.begin(), block.units.end());
      if (block.moved) moved = order.size();
    }
    order.resize(least_to_move(order, moved));
    take_back(order);
  }

 private:
  [[nodiscard]] Block block_of(std::vector<std::size_t> units, double share) const {
    Block block = {.units = std::move(units), .share = share};
    for (const std::size_t unit : block.units) block.work += work_[unit];
    return block;
  }

  [[nodiscard]] std::vector<bool> marks(std::span<const std::size_t> units, bool value) const {
    std::vector<bool> low(units_.size(), !value);
    for (const std::size_t unit : units) low[unit] = value;
    return low;
  }

  double measure(std::span<const std::size_t> units) {
    --runs_;
    return squared(trials_.measure(marks(units, true)));
  }

  double propose(std::span<const std::size_t> moved) {
    --runs_;
    return trials_.propose(marks(moved, false));
  }

  // What is left of a whole that one part nearly fills is noise, which matters if the whole is
  // large.
  double share_of_rest(std::span<const std::size_t> rest, double whole, double part) {
    if (part > whole / 2 && whole > 4 * squared(tolerance_)) return measure(rest);
    return std::max(whole - part, whole / 16);
  }

  void start(double whole) {
    std::vector<std::size_t> products;
    std::vector<std::size_t> others;
    for (std::size_t i = 0; i < units_.size(); ++i)
      (units_[i].product ? products : others).push_back(i);
    double share = whole;
    if (!products.empty() && !others.empty()) {
      // The others cannot be measured alone: they round the products' inputs and results as well.
      share = squared(propose(others));
      whole = std::max(whole - share, std::min(share, squared(tolerance_)) / 16);
    }
    if (!others.empty()) blocks_.push_back(block_of(others, whole));
    for (int round = 0; round < kRoundsOfSuspects && share > squared(tolerance_); ++round) {
      const auto rest = std::ranges::stable_partition(products, trials_.suspects);
      if (rest.empty() || rest.size() == products.size()) break;
      const std::vector<std::size_t> suspects(products.begin(), rest.begin());
      products.erase(products.begin(), rest.begin());
      const double before = std::exchange(share, measure(products));
      blocks_.push_back(block_of(suspects, std::max(before - share, before / 16)));
    }
    if (!products.empty()) blocks_.push_back(block_of(products, share));
  }

  // Leaves the moved blocks first, and either kind in the order of its error for its work.
  void choose() {
    std::ranges::stable_sort(blocks_, std::greater(),
                             [](const Block& block) { return block.share / block.work; });
    double left = squared(tolerance_);
    for (Block& block : std::views::reverse(blocks_)) {
      block.moved = block.share > left;
      if (!block.moved) left -= block.share;
    }
    std::ranges::stable_partition(blocks_, &Block::moved);
  }

  bool halve() {
    choose();
    const auto gain = [](const Block& block) {
      return block.moved && block.units.size() > 1 ? block.work : 0;
    };
    Block& whole = *std::ranges::max_element(blocks_, {}, gain);
    if (gain(whole) <= negligible_) return false;
    const auto middle = whole.units.begin() + (std::ssize(whole.units) / 2);
    Block first = block_of({whole.units.begin(), middle}, 0);
    Block second = block_of({middle, whole.units.end()}, 0);
    first.share = measure(first.units);
    second.share = share_of_rest(second.units, whole.share, first.share);
    whole = std::move(first);
    blocks_.push_back(std::move(second));
    return true;
  }

  // Moving none fails, and moving all is no plan.
  std::size_t least_to_move(std::span<const std::size_t> order, std::size_t guess) {
    std::vector<double> work = {0};
    for (const std::size_t unit : order) work.push_back(work.back() + work_[unit]);
    std::size_t fails = 0;
    std::size_t passes = order.size();
    while (runs_ > 0 && passes - fails > 1 &&
           (passes == order.size() || work[passes] - work[fails] > negligible_)) {
      guess = std::clamp(guess, fails + 1, passes - 1);
      (propose(order.first(guess)) <= tolerance_ ? passes : fails) = guess;
      // The estimate is rarely far off, so the first steps away from it are short.
      double next = (work[fails] + work[passes]) / 2;
      if (passes == order.size() && runs_ > 3) next = std::min(next, 2 * work[fails]);
      if (fails == 0) next = work[passes] * 3 / 4;
      if (passes == order.size() && runs_ == 1) next = work[passes];
      guess = std::ranges::lower_bound(work, next) - work.begin();
    }
    return passes;
  }

  void take_back(std::vector<std::size_t> moved) {
    std::vector<std::size_t> products = moved;
    std::erase_if(products, [&](std::size_t unit) {
      return !units_[unit].product || work_[unit] <= negligible_;
    });
    if (moved.size() < 2 || std::ssize(products) > runs_) return;
    std::ranges::stable_sort(products, std::greater(),
                             [&](std::size_t unit) { return work_[unit]; });
    for (const std::size_t product : products) {
      std::vector<std::size_t> fewer = moved;
      std::erase(fewer, product);
      if (!fewer.empty() && propose(fewer) <= tolerance_) moved = std::move(fewer);
    }
  }

  std::span<const Unit> units_;
  double tolerance_;
  int runs_;
  const Trials& trials_;
  std::vector<double> work_;
  double negligible_ = 0;
  std::vector<Block> blocks_;
};

}  // namespace

void search(std::span<const Unit> units, double error, double tolerance, int runs,
            const Trials& trials) {
  if (!units.empty()) Search(units, tolerance, runs, trials).run(error);
}

}  // namespace mezzo::onnx
