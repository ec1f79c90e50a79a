#include "core/arena.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <random>
#include <span>

namespace mezzo {
namespace {

constexpr size_t kPage = Arena::kPageSize;

bool is_mapped(void* page) { return msync(page, 1, MS_ASYNC) == 0; }

TEST(Arena, FreedNeighboursMergeToServeALargerBlock) {
  Arena arena(8 * kPage);
  void* first = arena.allocate(2 * kPage);
  void* second = arena.allocate(2 * kPage);
  void* third = arena.allocate(2 * kPage);
  EXPECT_EQ(arena.allocate(7 * kPage), nullptr);
  for (void* block : {first, third, second}) arena.deallocate(block);
  EXPECT_EQ(arena.allocate(7 * kPage), first);
}

TEST(Arena, RefusesWhatItCannotHold) {
  EXPECT_EQ(Arena(0).allocate(1), nullptr);
  EXPECT_EQ(Arena(kPage).allocate(SIZE_MAX), nullptr);
  Arena beyond_the_address_space(size_t{1} << 62);
  EXPECT_EQ(beyond_the_address_space.allocate(1), nullptr);
  EXPECT_FALSE(beyond_the_address_space.owns(&beyond_the_address_space));
}

TEST(Arena, GivesPagesBackThatAGrowingBlockLeavesBehind) {
  Arena arena(4096 * kPage);
  for (size_t pages = 32; pages <= 64; ++pages) {
    void* block = arena.allocate(pages * kPage);
    // Keeps the next block from using this one's place.
    ASSERT_NE(arena.allocate(pages == 32 ? 64 : 40 * kPage / 1024), nullptr);
    arena.deallocate(block);
    ASSERT_LE(arena.bytes_held(), (pages + 4) * kPage * 17 / 16);
  }
}

TEST(Arena, TakesOnlyTheAddressesThatItsBlocksNeed) {
  Arena arena(64 * kPage);
  auto* first = static_cast<std::byte*>(arena.allocate(4 * kPage));
  ASSERT_NE(arena.allocate(1), nullptr);
  EXPECT_FALSE(is_mapped(first + (5 * kPage)));
  arena.deallocate(first);
  EXPECT_TRUE(is_mapped(first));
  ASSERT_NE(arena.allocate(32 * kPage), nullptr);  // It does not fit in the first one's place.
  EXPECT_FALSE(is_mapped(first + (3 * kPage)));
  arena.release();
  EXPECT_FALSE(is_mapped(first));
  EXPECT_TRUE(is_mapped(first + (4 * kPage)));
}

TEST(Arena, LeavesAloneWhatOthersHaveMappedInItsRange) {
  char* foreign = nullptr;
  {
    Arena arena(64 * kPage);
    auto* first = static_cast<char*>(arena.allocate(4 * kPage));
    void* second = arena.allocate(1);
    arena.deallocate(first, /*keeps=*/false);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    foreign = static_cast<char*>(mmap(first + kPage, kPage, PROT_READ | PROT_WRITE, flags, -1, 0));
    ASSERT_EQ(foreign, first + kPage);
    *foreign = 1;
    EXPECT_FALSE(arena.owns(foreign));
    EXPECT_EQ(arena.allocate(3 * kPage), nullptr);
    arena.deallocate(second, /*keeps=*/false);
    EXPECT_EQ(arena.allocate(1), first);
    arena.release();
  }
  EXPECT_EQ(*foreign, 1);
  munmap(foreign, kPage);
}

TEST(Arena, BlocksKeepTheirContentsWhileOthersComeAndGo) {
  Arena arena(256 * kPage);
  std::mt19937 random(1);
  std::vector<std::span<unsigned char>> blocks(12);
  for (int turn = 0; turn < 400; ++turn) {
    const size_t slot = random() % blocks.size();
    std::span<unsigned char>& block = blocks[slot];
    if (!block.empty()) {
      ASSERT_EQ(std::ranges::count(block, slot + 1), block.size());
      arena.deallocate(block.data());
    }
    if (turn % 16 == 0) arena.release();
    const size_t size = 1 + (random() % (turn % 4 == 0 ? 2 * kPage : kPage / 8));
    void* start = arena.allocate(size);
    ASSERT_TRUE(arena.owns(start));
    size_t room = size;
    ASSERT_EQ(std::align(64, size, start, room), start);
    block = {static_cast<unsigned char*>(start), size};
    std::ranges::fill(block, slot + 1);
  }
  for (const auto block : blocks) arena.deallocate(block.data());
  arena.release();
  EXPECT_EQ(arena.bytes_in_use(), 0);
  EXPECT_EQ(arena.bytes_held(), 0);
}

}  // namespace
}  // namespace mezzo
